"""Position and time embeddings."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import (
    INDICES,
    check_at_least,
    check_int32,
    check_offsets,
    check_operand,
    check_rank,
    check_rows,
    check_seed,
    check_shape,
    check_table,
    count_sequences,
    require,
)
from .common import Empty, Needs, PerRow, Probability, Seed

INTEGER_INPUTS = (
    "seq_offsets",
    "num_targets",
    "cache_lengths",
    "time_boundaries",
    "timestamps",
    "query_times",
    "seed",
)


@dataclass(slots=True)
class Forward:
    x: Tensor
    seq_offsets: PerRow
    position_weight: Tensor
    alpha: float = 1.0
    from_end: bool = False
    num_targets: PerRow | None = None
    contextual_seq_len: int = 0
    cache_lengths: PerRow | None = None
    time_weight: Tensor | None = None
    time_boundaries: PerRow | None = None
    timestamps: PerRow | None = None
    query_times: PerRow | None = None
    p: Probability = 0.0
    seed: Seed | None = None


class Results(NamedTuple):
    out: Tensor
    # [T, tables]: each token's rows, or -1 for the padding. The time table's follow the position table's.
    table_rows: Tensor


@dataclass(slots=True)
class Backward:
    dout: Tensor
    table_rows: Tensor
    position_weight: Tensor
    time_weight: Tensor | None
    alpha: float
    p: Probability
    seed: Seed | None
    needs: Needs

    @property
    def x(self) -> Tensor:
        """Has the shape and dtype of x."""
        return self.dout


class Gradients(NamedTuple):
    x: Tensor | None
    position_weight: Tensor | None
    time_weight: Tensor | None


def _check_times(a: Forward) -> None:
    together = ("time_weight", "time_boundaries", "timestamps")
    given = [name for name in (*together, "query_times") if getattr(a, name) is not None]
    if given and (missing := [name for name in together if name not in given]):
        raise RuntimeError(f"{', '.join(missing)} must be given with {', '.join(given)}, got None")
    if a.time_weight is not None:
        check_table("time_weight", a.time_weight, a.x, "K + 1")
    for name in given[1:]:
        check_operand(name, getattr(a, name), a.x.device, (torch.int64,))
    if a.time_boundaries is not None:
        check_rank("time_boundaries", a.time_boundaries, 1, "[K]")


def check(a: Forward) -> None:
    check_rows("x", a.x)
    check_rank("x", a.x, 2, "[T, D]")
    check_offsets("seq_offsets", a.seq_offsets, a.x.device)
    check_table("position_weight", a.position_weight, a.x, "P")
    check_operand("num_targets", a.num_targets, a.x.device, INDICES)
    check_operand("cache_lengths", a.cache_lengths, a.x.device, INDICES)
    check_at_least("contextual_seq_len", a.contextual_seq_len, 0)
    if a.from_end and a.cache_lengths is not None:
        raise RuntimeError(
            "cache_lengths must be None with from_end, since new tokens would move the cached ones"
        )
    if a.contextual_seq_len and not a.from_end:
        raise RuntimeError(f"contextual_seq_len must be 0 without from_end, got {a.contextual_seq_len}")
    _check_times(a)
    check_seed(a.seed, a.x.device)


def allocate(a: Forward, empty: Empty) -> Results:
    tokens, batch = a.x.shape[0], count_sequences("seq_offsets", a.seq_offsets)
    positions = a.position_weight.shape[0]
    require(positions >= 1, lambda: f"position_weight must have at least 1 row, got {positions}")
    for name in ("num_targets", "cache_lengths", "query_times"):
        if (per_sequence := getattr(a, name)) is not None:
            check_shape(name, per_sequence, (batch,))
    if a.time_weight is not None:
        assert a.time_boundaries is not None and a.timestamps is not None
        check_shape("time_weight", a.time_weight, (a.time_boundaries.shape[0] + 1, a.x.shape[1]))
        check_shape("timestamps", a.timestamps, (tokens,))
    tables, time_rows = (1, 0) if a.time_weight is None else (2, a.time_weight.shape[0])
    check_int32("the number of rows of both tables", positions + time_rows)
    check_int32("the number of rows of x, times the number of tables,", tokens * tables)
    return Results(empty(a.x.shape, a.x.dtype), empty((tokens, tables), torch.int32))
