"""Plain norms: layer, RMS and swish."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .checks import check_at_least, check_dtype, check_rows, check_vectors
from .common import Results, empty, empty_gradients, empty_stats


@dataclass(slots=True)
class Forward:
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    center: bool  # layer norm, or else RMS norm
    activation: str  # of the normalized n: "none", "silu", or "swish" for x·σ(n)
    weight_offset: float
    round_before_weight: bool
    out_dtype: torch.dtype | None

    @property
    def lead(self) -> Tensor:
        return self.x


@dataclass(slots=True)
class Backward(Forward):
    stats: Tensor
    dy: Tensor
    needs: list[bool]


def forward(a: Forward) -> Results:
    x = a.x
    width = check_rows("x", x)
    check_vectors(width, x.device, weight=a.weight, bias=a.bias)
    check_at_least("eps", a.eps, 0)
    if a.out_dtype is not None:
        check_dtype("out_dtype", a.out_dtype)
    return empty(x, a.out_dtype), empty_stats(x, x.numel() // width, a.center)


def backward(a: Backward) -> Results:
    return empty_gradients((a.x, a.weight, a.bias), a.needs)
