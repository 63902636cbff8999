"""Adaptive norms, alone or after a gated residual."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from . import common
from .checks import check_at_least, check_dtype, check_operand, check_rows, check_shape, check_vectors
from .common import Empty, Needs, ShapeAndDtype, empty_stats

MODULATORS = ("gate", "scale", "shift")


@dataclass(slots=True)
class Forward:
    """A modulator has the shape of x, or else only its first few dimensions and its width.

    In the second case a group of rows shares each of its rows. All shared modulators have the same groups.
    """

    x: Tensor
    residual: Tensor | None = None
    gate: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-6
    center: bool = True  # layer norm, or else RMS norm
    out_dtype: torch.dtype | None = None


class Results(NamedTuple):
    out: Tensor
    total: Tensor | None  # the sum that is normalized, if there is a residual
    stats: Tensor


@dataclass(slots=True, kw_only=True)
class Backward(Forward):
    """Given `total`, residual is None. x is then an empty tensor of its dtype, unless the gate needs it."""

    total: Tensor | None
    stats: Tensor
    dout: Tensor | None
    dtotal: Tensor | None
    needs: Needs


class Gradients(NamedTuple):
    x: Tensor | None
    residual: Tensor | None
    gate: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def modulators(a: Forward) -> dict[str, Tensor]:
    return {name: tensor for name in MODULATORS if (tensor := getattr(a, name)) is not None}


def check(a: Forward) -> None:
    width, device = check_rows("x", a.x), a.x.device
    check_operand("residual", a.residual, device)
    for name, modulator in modulators(a).items():
        check_operand(name, modulator, device)
    check_vectors(width, device, weight=a.weight, bias=a.bias)
    check_at_least("eps", a.eps, 0)
    if a.out_dtype is not None:
        check_dtype("out_dtype", a.out_dtype)


def allocate(a: Forward, empty: Empty) -> Results:
    shape = a.x.shape
    if a.residual is not None:
        check_shape("residual", a.residual, shape)
    for name, modulator in modulators(a).items():
        check_shape(name, modulator, (*shape[: modulator.dim() - 1], shape[-1]))
    return Results(
        out=empty(shape, a.out_dtype or a.x.dtype),
        total=None if a.residual is None else empty(shape, a.residual.dtype),
        stats=empty_stats(empty, a.x.numel() // shape[-1], a.center),
    )


def allocate_gradients(a: Backward, empty: Empty) -> Gradients:
    if a.total is None:
        return common.allocate_gradients(a, empty)
    return common.allocate_gradients(a, empty, x=ShapeAndDtype(a.total.shape, a.x.dtype), residual=a.total)
