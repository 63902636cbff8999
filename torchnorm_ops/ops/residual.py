"""Dropout, add, norm: the basic, subset and parallel forms, each with layer norm and with RMS norm."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from ..library.family import family
from ..library.public import layer_and_rms_ops
from ..library.rows import Rows
from ..library.seed import draw_seed
from ..library.sharding import by_rows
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


def _terms_of_the_sum(a: meta.Forward) -> tuple[str, ...]:
    """Backward reads the sum in their place if it was returned anyway, and otherwise adds them up again."""
    if not a.prenorm:
        return ()
    reads_x0 = a.layerscale is not None or (a.rowscale is not None and a.rowscale.requires_grad)
    return ("x1", "residual") if reads_x0 else ("x0", "x1", "residual")


ROWS = Rows(per_row=("x0", "x1", "residual", "rowscale"), indices=("x0_subset", "out_subset"))
dropout_add_norm, _ = family(
    "_dropout_add_norm",
    meta,
    reference,
    kernels="rows.residual",
    shard=by_rows(ROWS),
    allocate_gradients=meta.allocate_gradients,
    no_gradient=(*ROWS.indices, "seed", "row_ids"),
    unsaved=_terms_of_the_sum,
)


def _run(
    a: meta.Forward,
    dropout_p: float,
    epsilon: float,
    prenorm: bool,
    residual_in_fp32: bool,
    return_dropout_mask: bool,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    seed: SymInt | None = None,
    round_sum: bool = False,
    round_before_weight: bool = False,
) -> meta.Results:
    """With the arguments that all three forms take."""
    check_probability("dropout_p", dropout_p)
    a.p, a.eps, a.prenorm = dropout_p, epsilon, prenorm
    a.residual_in_fp32, a.return_masks = residual_in_fp32, return_dropout_mask
    a.seed, a.weight_offset, a.out_dtype = draw_seed(seed, a.p, a.x0), weight_offset, out_dtype
    a.round_sum, a.round_before_weight = round_sum, round_before_weight
    return dropout_add_norm(a)


Options = Annotated[Any, _run]


def _reshape(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    check_allocated(name, tensor)  # `reshape` may copy it
    return tensor.reshape(shape)


def _flatten(name: str, tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 1 else _reshape(name, tensor, (-1,))


@layer_and_rms_ops("dropout_add_{}_norm", "(Tensor out, Tensor? residual_out, Tensor? mask)", rows=ROWS)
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
    **options: Options,
) -> tuple[Tensor | None, ...]:
    """Returns out, s if `prenorm`, and the mask if asked for. The norm is LN or RMS.

    s   = drop(x0·rowscale)·layerscale + residual
    out = norm(s)·(weight + weight_offset) + bias

    `round_sum` normalizes s as it would be returned. `round_before_weight` rounds norm(s) to x0's dtype.
    """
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
        center=center,
    )
    results = _run(a, dropout_p, epsilon, prenorm, residual_in_fp32, return_dropout_mask, **options)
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


@layer_and_rms_ops(
    "dropout_add_{}_norm_subset", "(Tensor out, Tensor? residual_out, Tensor? mask)", rows=ROWS
)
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
    **options: Options,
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
            **options,
        )
    if x0_subset is None or out_subset is None:
        given = "out_subset" if x0_subset is None else "x0_subset"
        raise RuntimeError(f"x0_subset and out_subset must be given together, got only {given}")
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
        center=center,
        rowscale_const=rowscale_const,
        out_numrows=out_numrows,
    )
    results = _run(a, dropout_p, epsilon, prenorm, residual_in_fp32, return_dropout_mask, **options)
    shaped = ((results.out, out_shape), (results.total, total_shape), (results.mask0, x0.shape))
    return tuple(None if result is None else result.view(shape) for result, shape in shaped)


@layer_and_rms_ops(
    "dropout_add_{}_norm_parallel_residual",
    "(Tensor out0, Tensor? out1, Tensor? residual_out, Tensor? mask0, Tensor? mask1)",
    rows=ROWS,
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
    **options: Options,
) -> tuple[Tensor | None, ...]:
    """Two branches with a mask each, and two results of one norm. Without weight1, out1 is None.

    s    = drop(x0) + drop(x1) + residual
    out0 = norm(s)·(weight0 + weight_offset) + bias0
    out1 = norm(s)·(weight1 + weight_offset) + bias1
    """
    check_vectors(check_rows("x0", x0), x0.device, weight0=weight0, bias0=bias0)
    a = meta.Forward(
        x0, x1, residual, weight=weight0, bias=bias0, weight1=weight1, bias1=bias1, center=center
    )
    results = _run(a, dropout_p, epsilon, prenorm, residual_in_fp32, return_dropout_mask, **options)
    mask1 = torch.ones_like(results.mask0) if results.mask0 is not None and x1 is None else results.mask1
    return results.out, results.out1, results.total, results.mask0, mask1
