"""Plain norms: layer, RMS and swish."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import check_at_least, check_dtype, check_rows, check_vectors
from .common import Empty, Needs, ShapeAndDtype, column_sums, empty_stats


@dataclass(slots=True)
class Forward:
    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5
    center: bool = True  # layer norm, or else RMS norm
    activation: str = "none"  # of the normalized n: "none", "silu", or "swish" for x·σ(n)
    weight_offset: float = 0.0
    round_before_weight: bool = False
    out_dtype: torch.dtype | None = None


class Results(NamedTuple):
    y: Tensor
    stats: Tensor


@dataclass(slots=True, kw_only=True)
class Backward(Forward):
    stats: Tensor
    dy: Tensor
    needs: Needs
    dskip: Tensor | None = None  # another gradient of x, which is added

    @property
    def dskip_sums(self) -> ShapeAndDtype:
        """Unrounded, since the skip's bias may have any dtype."""
        return column_sums(self.x.shape[-1], torch.promote_types(self.x.dtype, torch.float32))


class Gradients(NamedTuple):
    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    dskip_sums: Tensor | None = None


def check(a: Forward) -> None:
    width = check_rows("x", a.x)
    check_vectors(width, a.x.device, weight=a.weight, bias=a.bias)
    check_at_least("eps", a.eps, 0)
    if a.out_dtype is not None:
        check_dtype("out_dtype", a.out_dtype)


def allocate(a: Forward, empty: Empty) -> Results:
    shape = a.x.shape
    y = empty(shape, a.out_dtype or a.x.dtype)
    return Results(y, empty_stats(empty, a.x.numel() // shape[-1], a.center))
