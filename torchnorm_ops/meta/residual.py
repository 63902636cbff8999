"""Dropout, add, norm: the basic, subset and parallel forms."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .checks import (
    INDICES,
    check_at_least,
    check_dtype,
    check_operand,
    check_rows,
    check_seed,
    check_vectors,
)
from .common import Results, SymInt, empty, empty_gradients, empty_stats


@dataclass(slots=True)
class Forward:
    """With subsets, x0 and residual are matrices and the subsets are vectors."""

    x0: Tensor
    x1: Tensor | None
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    weight1: Tensor | None
    bias1: Tensor | None
    layerscale: Tensor | None
    rowscale: Tensor | None
    x0_subset: Tensor | None
    out_subset: Tensor | None
    seed: Tensor | None  # None turns dropout off
    row_ids: Tensor | None  # each row's position in the whole tensor, if this is a shard
    p: float
    eps: float
    center: bool  # layer norm, or else RMS norm
    rowscale_const: float
    out_numrows: SymInt
    weight_offset: float
    out_dtype: torch.dtype | None
    residual_in_fp32: bool
    prenorm: bool
    return_masks: bool

    @property
    def lead(self) -> Tensor:
        return self.x0


@dataclass(slots=True)
class Backward(Forward):
    """Given `total`, the forward's sum, its terms are not saved.

    x1 and residual are then None. x0 is an empty tensor of its dtype, unless layerscale needs it.
    """

    x0_shape: list[SymInt]
    total: Tensor | None
    stats: Tensor
    dout: Tensor | None
    dout1: Tensor | None
    dtotal: Tensor | None
    needs: list[bool]


def _stream_shape(a: Forward, x0_shape: Sequence[int]) -> Sequence[int]:
    return x0_shape if a.x0_subset is None else (a.x0_subset.numel(), x0_shape[-1])


def _check(a: Forward) -> None:
    x0, device = a.x0, a.x0.device
    width = check_rows("x0", x0)
    if a.x1 is not None:
        check_operand("x1", a.x1, x0.shape, device, (x0.dtype,))
    if a.x0_subset is not None and a.out_subset is not None:
        check_operand("x0_subset", a.x0_subset, (a.x0_subset.numel(),), device, INDICES)
        check_operand("out_subset", a.out_subset, a.x0_subset.shape, device, INDICES)
    if a.residual is not None:
        check_operand("residual", a.residual, _stream_shape(a, x0.shape), device)
    if a.rowscale is not None:
        check_operand("rowscale", a.rowscale, x0.shape[:-1], device)
    check_vectors(
        width, device, weight=a.weight, bias=a.bias, weight1=a.weight1, bias1=a.bias1, layerscale=a.layerscale
    )
    if a.bias1 is not None and a.weight1 is None:
        raise RuntimeError("bias1 must be None when weight1 is, got a tensor")
    check_at_least("epsilon", a.eps, 0)
    check_seed(a.seed, device)
    if a.out_dtype is not None:
        check_dtype("out_dtype", a.out_dtype)


def forward(a: Forward) -> Results:
    _check(a)
    x0, width = a.x0, a.x0.shape[-1]
    if a.x0_subset is None:
        rows, out = x0.numel() // width, empty(x0, a.out_dtype)
    else:
        rows, out = a.x0_subset.numel(), x0.new_empty((a.out_numrows, width), dtype=a.out_dtype)
    total = None
    if a.prenorm and a.residual is not None:
        total = empty(a.residual)
    elif a.prenorm:
        total = x0.new_empty(_stream_shape(a, x0.shape), dtype=torch.float32 if a.residual_in_fp32 else None)
    return (
        out,
        None if a.weight1 is None else empty(out),
        total,
        empty(x0, torch.uint8) if a.return_masks else None,
        empty(x0, torch.uint8) if a.return_masks and a.x1 is not None else None,
        empty_stats(x0, rows, a.center),
    )


def backward(a: Backward) -> Results:
    dx0, dx1 = [a.x0.new_empty(a.x0_shape) if need else None for need in a.needs[:2]]
    like_residual = a.residual if a.total is None else a.total
    others = (like_residual, a.weight, a.bias, a.weight1, a.bias1, a.layerscale)
    return dx0, dx1, *empty_gradients(others, a.needs[2:])
