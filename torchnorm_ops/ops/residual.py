"""Dropout, add, norm: the basic, subset and parallel forms, each with layer norm and with RMS norm."""

import math
from collections.abc import Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .. import fields
from ..library.autograd import register_gradient
from ..library.kernel_op import KernelOp
from ..library.public import layer_and_rms_ops
from ..library.seed import draw_seed
from ..library.sharding import Rule
from ..meta import residual as meta
from ..meta.checks import (
    check_allocated,
    check_at_least,
    check_probability,
    check_rows,
    check_vectors,
    require,
)
from ..meta.common import SymInt
from ..reference import residual as reference


def _kernels() -> ModuleType:
    from ..kernels.rows import residual

    return residual


def _sum_or_terms(a: meta.Forward, results: meta.Results) -> tuple[Any, meta.Results]:
    """Backward reads the sum if it was returned anyway, and otherwise adds its terms up again."""
    saved = SimpleNamespace(**fields.by_name(a), x0_shape=a.x0.shape)
    if results.total is not None:
        reads_x0 = a.layerscale is not None or (a.rowscale is not None and a.rowscale.requires_grad)
        saved.x0, saved.x1, saved.residual = a.x0 if reads_x0 else a.x0.new_empty(0), None, None
    return saved, results


dropout_add_norm = KernelOp(
    "_dropout_add_norm",
    meta.Forward,
    meta.Results,
    check=meta.check,
    allocate=meta.allocate,
    formula=reference.results,
    prepare=lambda a: _kernels().prepare_forward(a),
    shard=Rule(
        ("x0", "x1", "residual", "rowscale"),
        # A subset names rows of the whole tensor, so that form is not split.
        allows=lambda a, dim: a.x0_subset is None and dim < a.x0.dim() - 1,
        statistics=("stats",),
    ),
)
dropout_add_norm_backward = KernelOp(
    "_dropout_add_norm_backward",
    meta.Backward,
    meta.Gradients,
    allocate=meta.allocate_gradients,
    formula=reference.gradients,
    prepare=lambda a: _kernels().prepare_backward(a),
)
register_gradient(
    dropout_add_norm,
    dropout_add_norm_backward,
    no_gradient=("x0_subset", "out_subset", "seed", "row_ids"),
    amend_saved=_sum_or_terms,
)


def _reshape(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    check_allocated(name, tensor)  # `reshape` may copy it
    return tensor.reshape(shape)


def _flatten(name: str, tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 1 else _reshape(name, tensor, (-1,))


@layer_and_rms_ops("dropout_add_{}_norm", "(Tensor out, Tensor? residual_out, Tensor? mask)")
def basic(
    center: bool,
    /,
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    seed: SymInt | None = None,
    round_sum: bool = False,
    round_before_weight: bool = False,
) -> tuple[Tensor | None, ...]:
    """Returns out, s if `prenorm`, and the mask if asked for. The norm is LN or RMS.

    s   = drop(x0·rowscale)·layerscale + residual
    out = norm(s)·(weight + weight_offset) + bias

    `round_sum` normalizes s as it would be returned. `round_before_weight` rounds norm(s) to x0's dtype.
    """
    check_probability("dropout_p", dropout_p)
    if rowscale is not None:
        rows, shape = x0.numel() // check_rows("x0", x0), rowscale.shape
        require(
            rowscale.numel() == rows,
            lambda: f"rowscale must have one value for each of the {rows} rows, got {list(shape)}",
        )
        rowscale = _reshape("rowscale", rowscale, x0.shape[:-1])
    a = meta.Forward(
        x0,
        residual=residual,
        weight=weight,
        bias=bias,
        layerscale=layerscale,
        rowscale=rowscale,
        seed=draw_seed(seed, dropout_p, x0),
        p=dropout_p,
        eps=epsilon,
        center=center,
        weight_offset=weight_offset,
        out_dtype=out_dtype,
        residual_in_fp32=residual_in_fp32,
        prenorm=prenorm,
        return_masks=return_dropout_mask,
        round_sum=round_sum,
        round_before_weight=round_before_weight,
    )
    results = dropout_add_norm(a)
    return results.out, results.total, results.mask0


def _shape_like(name: str, rows: int, x0: Tensor) -> tuple[int, ...]:
    """`[-1, *x0.shape[1:]]` for that many rows, also when there are none."""
    if x0.dim() == 1:
        return (rows * x0.shape[0],)
    inner = math.prod(x0.shape[1:-1])
    empty = isinstance(inner, int) and inner == 0
    require(
        rows == 0 if empty else rows % inner == 0,
        lambda: f"{name} must be a multiple of {inner}, the rows in one x0[i], got {rows}",
    )
    return x0.shape if empty else (rows // inner, *x0.shape[1:])


@layer_and_rms_ops("dropout_add_{}_norm_subset", "(Tensor out, Tensor? residual_out, Tensor? mask)")
def subset(
    center: bool,
    /,
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    layerscale: Tensor | None = None,
    x0_subset: Tensor | None = None,
    out_subset: Tensor | None = None,
    rowscale_const: float = 1.0,
    out_numrows: SymInt = 0,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    seed: SymInt | None = None,
    round_sum: bool = False,
    round_before_weight: bool = False,
) -> tuple[Tensor | None, ...]:
    """The basic form where x0 and out hold only some rows. The indices count from 1, and 0 means none.

    s[i] = residual[i] + drop(x0[x0_subset[i] − 1]·rowscale_const)·layerscale
    out[out_subset[i] − 1] = norm(s[i])·(weight + weight_offset) + bias
    """
    if x0_subset is None and out_subset is None:
        return basic(
            center,
            x0,
            residual,
            weight,
            bias,
            dropout_p=dropout_p,
            epsilon=epsilon,
            layerscale=layerscale,
            prenorm=prenorm,
            residual_in_fp32=residual_in_fp32,
            return_dropout_mask=return_dropout_mask,
            weight_offset=weight_offset,
            out_dtype=out_dtype,
            seed=seed,
            round_sum=round_sum,
            round_before_weight=round_before_weight,
        )
    if x0_subset is None or out_subset is None:
        given = "out_subset" if x0_subset is None else "x0_subset"
        raise RuntimeError(f"x0_subset and out_subset must be given together, got only {given}")
    check_probability("dropout_p", dropout_p)
    check_at_least("out_numrows", out_numrows, 0)
    width = check_rows("x0", x0)
    out_shape = _shape_like("out_numrows", out_numrows, x0)
    total_shape = _shape_like("the size of x0_subset", x0_subset.numel(), x0) if prenorm else ()
    if residual is not None:
        residual = _reshape("residual", residual, (-1, check_rows("residual", residual)))
    a = meta.Forward(
        _reshape("x0", x0, (-1, width)),
        residual=residual,
        weight=weight,
        bias=bias,
        layerscale=layerscale,
        x0_subset=_flatten("x0_subset", x0_subset),
        out_subset=_flatten("out_subset", out_subset),
        seed=draw_seed(seed, dropout_p, x0),
        p=dropout_p,
        eps=epsilon,
        center=center,
        rowscale_const=rowscale_const,
        out_numrows=out_numrows,
        weight_offset=weight_offset,
        out_dtype=out_dtype,
        residual_in_fp32=residual_in_fp32,
        prenorm=prenorm,
        return_masks=return_dropout_mask,
        round_sum=round_sum,
        round_before_weight=round_before_weight,
    )
    results = dropout_add_norm(a)
    shaped = ((results.out, out_shape), (results.total, total_shape), (results.mask0, x0.shape))
    return tuple(None if result is None else result.view(shape) for result, shape in shaped)


@layer_and_rms_ops(
    "dropout_add_{}_norm_parallel_residual",
    "(Tensor out0, Tensor? out1, Tensor? residual_out, Tensor? mask0, Tensor? mask1)",
)
def parallel(
    center: bool,
    /,
    x0: Tensor,
    x1: Tensor | None,
    residual: Tensor | None,
    weight0: Tensor | None,
    bias0: Tensor | None,
    weight1: Tensor | None,
    bias1: Tensor | None,
    dropout_p: float,
    epsilon: float,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    seed: SymInt | None = None,
    round_sum: bool = False,
    round_before_weight: bool = False,
) -> tuple[Tensor | None, ...]:
    """Two branches with a mask each, and two results of one norm. Without weight1, out1 is None.

    s    = drop(x0) + drop(x1) + residual
    out0 = norm(s)·(weight0 + weight_offset) + bias0
    out1 = norm(s)·(weight1 + weight_offset) + bias1
    """
    check_probability("dropout_p", dropout_p)
    check_vectors(check_rows("x0", x0), x0.device, weight0=weight0, bias0=bias0)
    a = meta.Forward(
        x0,
        x1,
        residual,
        weight=weight0,
        bias=bias0,
        weight1=weight1,
        bias1=bias1,
        seed=draw_seed(seed, dropout_p, x0),
        p=dropout_p,
        eps=epsilon,
        center=center,
        weight_offset=weight_offset,
        out_dtype=out_dtype,
        residual_in_fp32=residual_in_fp32,
        prenorm=prenorm,
        return_masks=return_dropout_mask,
        round_sum=round_sum,
        round_before_weight=round_before_weight,
    )
    results = dropout_add_norm(a)
    mask1 = torch.ones_like(results.mask0) if results.mask0 is not None and x1 is None else results.mask1
    return results.out, results.out1, results.total, results.mask0, mask1
