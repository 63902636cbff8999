"""Cases for `rms_norm_mlp` with a residual, and a hidden size of three widths."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import hstu_cases
from .case import BARE, Case, Workload


def _matmuls(ops: Any, x: Tensor, both_weights: Tensor, hidden: Tensor, down_weight: Tensor) -> list[Tensor]:
    return [F.linear(x, both_weights), F.linear(hidden, down_weight)]


def block(rows: int, width: int, trains: bool, dtype: torch.dtype = torch.bfloat16) -> Workload:
    randn = functools.partial(hstu_cases.randn, dtype=dtype)
    x, hidden_size = randn(rows, width), 3 * width
    both_weights = randn(2 * hidden_size, width) * width**-0.5
    down_weight = randn(width, hidden_size) * hidden_size**-0.5
    return Workload(
        lambda ops, *inputs: ops.rms_norm_mlp(*inputs),
        [x, randn(rows, width), randn(width), *both_weights.chunk(2), down_weight],
        trains=trains,
        bare=Workload(_matmuls, [x, both_weights, randn(rows, hidden_size), down_weight], trains=trains),
    )


def case(rows: int, width: int, trains: bool, clock: str, dtype: torch.dtype = torch.bfloat16) -> Case:
    name = f"{rows}×{width}, {'training' if trains else 'inference'}{', float32' * (dtype == torch.float32)}"
    make = functools.partial(block, rows, width, trains, dtype)
    return Case(name, make, (BARE, "compiled"), clock=clock, rounds=3)


SUITES = {
    "mlp": [
        *[
            case(16384, width, trains, clock="sustained")
            for trains in (False, True)
            for width in (1024, 2048, 4096)
        ],
        *[case(rows, 4096, trains=False, clock="short graph") for rows in (1, 32, 64, 512)],
        case(1, 1024, trains=False, clock="short graph"),
        case(4096, 1024, trains=True, clock="graph", dtype=torch.float32),
    ]
}
