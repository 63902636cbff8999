"""Cases for the norms with float8 results. Bytes count the row-sized tensors only, and not the scales."""

from typing import Any

from torch import Tensor

from .case import Case, Workload
from .row_cases import Randn
from .transformer_cases import case

HALF_A_FLOAT8_STEP = 8.0  # in units of bfloat16's epsilon


def float8_norm(randn: Randn, rows: int, width: int, op: str, adds: bool = True, **options: Any) -> Workload:
    x = randn(rows, width)
    inputs = dict(x=x, weight=randn(width))
    inputs |= dict(residual=randn(rows, width)) if adds else {}
    inputs |= dict(bias=randn(width)) if op == "layer_norm_fp8" else {}

    def call(ops: Any, *tensors: Tensor) -> Any:
        return getattr(ops, op)(**dict(zip(inputs, tensors, strict=True)), **options)

    moved = (3 if adds else 1) * x.nbytes + x.numel()
    return Workload(call, [*inputs.values()], (moved, 0), trains=False, tolerance=HALF_A_FLOAT8_STEP)


def float8_case(op: str, width: int, note: str = "", **options: Any) -> Case:
    return case(f"{op}{note} 16384×{width}", float8_norm, rows=16384, width=width, op=op, **options)


SUITES = {
    "float8": [
        float8_case("rms_norm_fp8", 4096),
        float8_case("rms_norm_fp8", 4096, ", groups of 128", group_size=128),
        float8_case("layer_norm_fp8", 4096),
        float8_case("layer_norm_fp8", 4096, ", groups of 128", group_size=128),
        float8_case("rms_norm_fp8", 4096, ", no residual", adds=False),
        float8_case("rms_norm_fp8", 4096, ", no residual, groups of 128", adds=False, group_size=128),
        float8_case(
            "rms_norm_fp8", 7168, ", groups of 128, powers of two", group_size=128, power_of_two=True
        ),
        float8_case("rms_norm_fp8", 3072, ", groups of 96", group_size=96),
    ]
}
