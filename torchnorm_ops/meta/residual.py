"""Dropout, add, norm: the basic, subset and parallel forms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from . import common
from .checks import (
    INDICES,
    check_at_least,
    check_at_most,
    check_dtype,
    check_operand,
    check_rows,
    check_seed,
    check_shape,
    check_vectors,
)
from .common import Empty, Needs, PerRow, Probability, Seed, ShapeAndDtype, SymInt, empty_stats

# The two branches have streams of the dropout mask to themselves.
X0_STREAM, X1_STREAM = 0, 1


@dataclass(slots=True)
class Forward:
    """With subsets, x0 and residual are matrices and the subsets are vectors."""

    x0: Tensor
    x1: Tensor | None = None
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    weight1: Tensor | None = None
    bias1: Tensor | None = None
    layerscale: Tensor | None = None
    rowscale: PerRow | None = None
    x0_subset: PerRow | None = None
    out_subset: PerRow | None = None
    seed: Seed | None = None  # None turns dropout off
    row_ids: PerRow | None = None  # each row's position in the whole tensor, if this is a shard
    p: Probability = 0.0
    eps: float = 1e-5
    center: bool = True  # layer norm, or else RMS norm
    rowscale_const: float = 1.0
    out_numrows: SymInt = 0
    weight_offset: float = 0.0
    out_dtype: torch.dtype | None = None
    residual_in_fp32: bool = False
    prenorm: bool = False
    return_masks: bool = False
    round_sum: bool = False
    round_before_weight: bool = False

    @property
    def x0_shape(self) -> Sequence[int]:
        return self.x0.shape


class Results(NamedTuple):
    out: Tensor
    out1: Tensor | None
    total: Tensor | None  # the sum that is normalized
    mask0: Tensor | None
    mask1: Tensor | None
    stats: Tensor


@dataclass(slots=True, kw_only=True)
class Backward(Forward):
    """Given `total`, its terms are not saved.

    x1 and residual are then None. x0 is an empty tensor of its dtype, unless layerscale or rowscale needs it.
    """

    x0_shape: Sequence[SymInt] = field()  # saved in place of the property, since x0 may not be
    total: Tensor | None
    stats: Tensor
    dout: Tensor | None
    dout1: Tensor | None
    dtotal: Tensor | None
    needs: Needs


class Gradients(NamedTuple):
    x0: Tensor | None
    x1: Tensor | None
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    weight1: Tensor | None
    bias1: Tensor | None
    layerscale: Tensor | None
    rowscale: Tensor | None


def total_dtype(a: Forward) -> torch.dtype:
    if a.residual is not None:
        return a.residual.dtype
    return torch.float32 if a.residual_in_fp32 else a.x0.dtype


def check(a: Forward) -> None:
    width, device = check_rows("x0", a.x0), a.x0.device
    check_operand("x1", a.x1, device, (a.x0.dtype,))
    check_operand("x0_subset", a.x0_subset, device, INDICES)
    check_operand("out_subset", a.out_subset, device, INDICES)
    check_operand("residual", a.residual, device)
    check_operand("rowscale", a.rowscale, device)
    check_vectors(
        width, device, weight=a.weight, bias=a.bias, weight1=a.weight1, bias1=a.bias1, layerscale=a.layerscale
    )
    if a.bias1 is not None and a.weight1 is None:
        raise RuntimeError("bias1 must be None when weight1 is, got a tensor")
    check_at_least("epsilon", a.eps, 0)
    check_seed(a.seed, device)
    if a.out_dtype is not None:
        check_dtype("out_dtype", a.out_dtype)


def allocate(a: Forward, empty: Empty) -> Results:
    x0_shape: Sequence[int] = a.x0.shape
    total_shape = out_shape = x0_shape
    if a.x0_subset is not None and a.out_subset is not None:
        rows, width = a.x0_subset.numel(), x0_shape[-1]
        check_shape("x0_subset", a.x0_subset, (rows,))
        check_shape("out_subset", a.out_subset, (rows,))
        # A row that no entry can name would be left unwritten.
        check_at_most("the number of rows of x0", x0_shape[0], "the size of x0_subset", rows)
        check_at_most("out_numrows", a.out_numrows, "the size of out_subset", rows)
        total_shape, out_shape = (rows, width), (a.out_numrows, width)
    if a.x1 is not None:
        check_shape("x1", a.x1, x0_shape)
    if a.rowscale is not None:
        check_shape("rowscale", a.rowscale, x0_shape[:-1])
    if a.residual is not None:
        check_shape("residual", a.residual, total_shape)
    out_dtype = a.out_dtype or a.x0.dtype
    return Results(
        out=empty(out_shape, out_dtype),
        out1=None if a.weight1 is None else empty(out_shape, out_dtype),
        total=empty(total_shape, total_dtype(a)) if a.prenorm else None,
        mask0=empty(x0_shape, torch.uint8) if a.return_masks else None,
        mask1=empty(x0_shape, torch.uint8) if a.return_masks and a.x1 is not None else None,
        stats=empty_stats(empty, math.prod(total_shape[:-1]), a.center),
    )


def allocate_gradients(a: Backward, empty: Empty) -> Gradients:
    branch, total = ShapeAndDtype(a.x0_shape, a.x0.dtype), a.residual if a.total is None else a.total
    return common.allocate_gradients(a, empty, x0=branch, x1=branch, residual=total)
