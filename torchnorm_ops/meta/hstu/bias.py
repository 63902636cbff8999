"""The checks of attention's relative bias. `a` may be the arguments of any op that attends."""

from typing import Any

import torch

from ..checks import check_operand, check_rank, check_shape, require

MAX_BOUNDARIES = 1024
_TIME_ARGUMENTS = ("time_bias", "time_boundaries", "query_times", "key_times")


def has_bias(a: Any) -> bool:
    return a.position_bias is not None or a.time_bias is not None


def _check_position_bias(a: Any, device: torch.device) -> None:
    check_operand("position_bias", a.position_bias, device)
    check_rank("position_bias", a.position_bias, 1, "[2P - 1]")
    size = a.position_bias.shape[0]
    require(size % 2 == 1, lambda: f"position_bias must have an odd length, 2P - 1, got {size}")


def _check_time_bias(a: Any, device: torch.device) -> None:
    check_operand("time_bias", a.time_bias, device)
    for name in _TIME_ARGUMENTS[1:]:
        check_operand(name, getattr(a, name), device, (torch.int64,))
    check_rank("time_boundaries", a.time_boundaries, 1, "[K]")
    count = a.time_boundaries.shape[0]
    require(
        count <= MAX_BOUNDARIES,
        lambda: f"time_boundaries must have at most {MAX_BOUNDARIES} values, got {count}",
    )
    check_rank("time_bias", a.time_bias, 1, "[K + 1]")
    size = a.time_bias.shape[0]
    require(
        size == count + 1,
        lambda: f"time_bias must have one value more than the {count} of time_boundaries, got {size}",
    )


def check_bias(a: Any, device: torch.device) -> None:
    if a.position_bias is not None:
        _check_position_bias(a, device)
    if given := [name for name in _TIME_ARGUMENTS if getattr(a, name) is not None]:
        if missing := [name for name in _TIME_ARGUMENTS if name not in given]:
            raise RuntimeError(f"{', '.join(missing)} must be given with {', '.join(given)}, got None")
        _check_time_bias(a, device)


def check_times(a: Any, queries: int, keys: int) -> None:
    if a.time_bias is not None:
        check_shape("query_times", a.query_times, (queries,))
        check_shape("key_times", a.key_times, (keys,))
