"""An RMS norm on each side of a residual sum."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from . import common
from .checks import check_at_least, check_operand, check_rows, check_shape, check_vectors
from .common import Empty, Needs, empty_stats


@dataclass(slots=True)
class Forward:
    x: Tensor
    residual: Tensor
    weight0: Tensor | None = None
    weight1: Tensor | None = None
    eps: float = 1e-6
    weight_offset: float = 0.0
    round_before_weight: bool = False


class Results(NamedTuple):
    out: Tensor
    total: Tensor
    stats: Tensor  # of the total
    x_stats: Tensor


@dataclass(slots=True, kw_only=True)
class Backward(Forward):
    """The residual is not saved: an empty tensor stands in for it."""

    total: Tensor
    stats: Tensor
    x_stats: Tensor
    dout: Tensor | None
    dtotal: Tensor | None
    needs: Needs


class Gradients(NamedTuple):
    x: Tensor | None
    residual: Tensor | None
    weight0: Tensor | None
    weight1: Tensor | None


def check(a: Forward) -> None:
    width, device = check_rows("x", a.x), a.x.device
    check_operand("residual", a.residual, device)
    check_vectors(width, device, weight0=a.weight0, weight1=a.weight1)
    check_at_least("eps", a.eps, 0)


def allocate(a: Forward, empty: Empty) -> Results:
    shape = a.x.shape
    check_shape("residual", a.residual, shape)
    rows = a.x.numel() // shape[-1]
    return Results(
        out=empty(shape, a.x.dtype),
        total=empty(shape, a.residual.dtype),
        stats=empty_stats(empty, rows, center=False),
        x_stats=empty_stats(empty, rows, center=False),
    )


def allocate_gradients(a: Backward, empty: Empty) -> Gradients:
    return common.allocate_gradients(a, empty, residual=a.total)
