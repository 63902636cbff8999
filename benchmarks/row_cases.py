"""Cases for the row ops. Bytes count the row-sized tensors only: parameters and statistics are overhead."""

import dataclasses
import functools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .case import Case, Workload

Randn = Callable[..., Tensor]
Family = Callable[[Randn, int, int], Workload]


def gated(randn: Randn, rows: int, width: int, concat: bool = False, heads: int | None = None) -> Workload:
    def call(ops: Any, *inputs: Tensor) -> Any:
        if heads:
            return ops.group_norm_mul_dropout(*inputs, 1e-5, 0.2, True, concat, heads)
        return ops.layer_norm_mul_dropout(*inputs, 1e-5, 0.2, True, concat)

    x, y_blocks = randn(rows, width), 3 if concat else 1
    inputs = (x, randn(rows, width), randn(heads or width), randn(heads or width))
    return Workload(call, inputs, ((2 + y_blocks) * x.nbytes, (4 + y_blocks) * x.nbytes))


def norm(randn: Randn, rows: int, width: int, op: str) -> Workload:
    x, parameters = randn(rows, width), [randn(width) for _ in range(1 if op == "rms_norm" else 2)]
    return Workload(
        lambda ops, *inputs: getattr(ops, op)(*inputs), (x, *parameters), (2 * x.nbytes, 3 * x.nbytes)
    )


def add(randn: Randn, rows: int, width: int, fp32_residual: bool = False) -> Workload:
    x0, residual = randn(rows, width), randn(rows, width).float() if fp32_residual else randn(rows, width)
    return Workload(
        lambda ops, *inputs: ops.dropout_add_layer_norm(*inputs, 0.1, 1e-5, prenorm=True),
        (x0, residual, randn(width), randn(width)),
        (2 * x0.nbytes + 2 * residual.nbytes, 2 * x0.nbytes + 3 * residual.nbytes),
    )


def add_without_dropout(randn: Randn, rows: int, width: int) -> Workload:
    x0 = randn(rows, width)
    return Workload(
        lambda ops, *inputs: ops.dropout_add_rms_norm(*inputs, None, 0.0, 1e-5, prenorm=True),
        (x0, randn(rows, width), randn(width)),
        (4 * x0.nbytes, 5 * x0.nbytes),
    )


def parallel(randn: Randn, rows: int, width: int) -> Workload:
    streams = [randn(rows, width) for _ in range(3)]
    return Workload(
        lambda ops, *inputs: ops.dropout_add_layer_norm_parallel_residual(*inputs, 0.1, 1e-5, prenorm=True),
        (*streams, *[randn(width) for _ in range(4)]),
        (6 * streams[0].nbytes, 7 * streams[0].nbytes),
    )


def subset(randn: Randn, rows: int, width: int) -> Workload:
    """A random quarter of the 256-row samples skips the branch before, and another the branch after."""
    x0, residual, sample = randn(rows * 3 // 4, width), randn(rows, width), min(256, rows // 4)

    def index() -> Tensor:
        kept = (torch.randperm(rows // sample, device=x0.device) % 4 > 0).repeat_interleave(sample)
        return (kept.cumsum(0) * kept).int()

    options = {"x0_subset": index(), "out_subset": index(), "rowscale_const": 4 / 3, "out_numrows": len(x0)}
    return Workload(
        lambda ops, *inputs: ops.dropout_add_layer_norm_subset(*inputs, 0.1, 1e-5, prenorm=True, **options),
        (x0, residual, randn(width), randn(width)),
        (2 * x0.nbytes + 2 * residual.nbytes, 3 * x0.nbytes + 2 * residual.nbytes),
    )


FAMILIES: dict[str, Family] = {
    "layer_norm_mul_dropout": gated,
    "layer_norm_mul_dropout, concat_ux": functools.partial(gated, concat=True),
    "group_norm_mul_dropout, 4 heads, concat_ux": functools.partial(gated, concat=True, heads=4),
    **{op: functools.partial(norm, op=op) for op in ("layer_norm", "rms_norm", "swish_layer_norm")},
    "dropout_add_layer_norm": add,
    "dropout_add_layer_norm, fp32 residual": functools.partial(add, fp32_residual=True),
    "dropout_add_rms_norm, no dropout": add_without_dropout,
    "dropout_add_layer_norm_subset": subset,
    "dropout_add_layer_norm_parallel_residual": parallel,
}
GATED, PLAIN, OTHERS = list(FAMILIES)[:3], list(FAMILIES)[3:5], list(FAMILIES)[5:]
ONE_OF_EACH = ["layer_norm_mul_dropout", "layer_norm", "rms_norm", "dropout_add_layer_norm"]
WIDTHS = sorted([*(2**n for n in range(6, 17)), 192, 768, 1280, 1600, 2560, 3000, 5120, 7168, 12288])
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def case(
    family: str, rows: int, width: int, dtype: str = "bf16", device: str = "cuda", **options: Any
) -> Case:
    randn = functools.partial(torch.randn, dtype=DTYPES[dtype], device=device)
    options.setdefault("peers", ("eager", "compiled", *(["Liger"] if family in PLAIN else [])))
    return Case(f"{family} {rows}×{width} {dtype}", lambda: FAMILIES[family](randn, rows, width), **options)


def many_rows(width: int, dtype: str) -> int:
    """Enough for 268 MB a tensor, or a little less."""
    return 2**28 // DTYPES[dtype].itemsize // width // 1024 * 1024


def across_widths(family: str, width: int, dtype: str) -> Case:
    peers = ("compiled", *(["Liger"] if family in PLAIN else []))
    return case(
        family, many_rows(width, dtype), width, dtype, peers=peers, series=(f"{family} {dtype}", width)
    )


def with_new_row_counts(family: str) -> Case:
    """As in training on jagged batches. They are few enough that the GPU waits for the host."""
    row_counts = random.Random(0).sample(range(1, 1001), 1000)
    largest = case(family, max(row_counts), 512)
    return Case(
        f"{family}, 1 to 1000 rows of 512 bf16",
        lambda: dataclasses.replace(largest.make(), row_counts=row_counts),
        peers=("eager",),
        clock="host",
        rounds=5,
    )


SUITES = {
    "rows": [
        *[case(family, 262144, 512) for family in GATED],
        *[case(family, 1048576, 128) for family in PLAIN],
        *[case(family, *shape) for family in (*PLAIN, *OTHERS) for shape in ((131072, 768), (32768, 4096))],
    ],
    "widths": [
        across_widths(family, width, dtype) for family in ONE_OF_EACH for dtype in DTYPES for width in WIDTHS
    ],
    "small": [
        case(family, rows, width, peers=("eager",), clock="short graph")
        for family in ONE_OF_EACH
        for width in (512, 4096)
        for rows in (1, 64, 512, 4096)
    ],
    "scaling": [case(family, rows, 768, peers=()) for family in ONE_OF_EACH for rows in (65536, 655360)],
    "host": [with_new_row_counts(family) for family in ONE_OF_EACH],
    "cpu": [case("layer_norm_mul_dropout", 4096, 512, "fp32", "cpu", peers=("eager",), clock="wall")],
}
