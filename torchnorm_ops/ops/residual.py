"""Dropout, add, norm: the basic, subset and parallel forms, each with layer norm and with RMS norm."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..library.autograd import register_gradient
from ..library.kernel_op import RowOp
from ..library.public import Composite, public_op
from ..library.seed import draw_seed
from ..library.sharding import Rule
from ..meta import residual as meta
from ..meta.checks import check_at_least, check_probability, check_rows, check_vectors, require
from ..meta.common import Results, SymInt

forward = RowOp(
    "_dropout_add_norm",
    meta.Forward,
    "(Tensor out, Tensor? out1, Tensor? total, Tensor? mask0, Tensor? mask1, Tensor stats)",
    "residual.forward",
    # A subset names rows of the whole tensor, so that form is not split.
    Rule(("x0", "x1", "residual", "rowscale"), lambda a, dim: a.x0_subset is None and dim < a.x0.dim() - 1),
)
backward = RowOp(
    "_dropout_add_norm_backward",
    meta.Backward,
    "(Tensor? dx0, Tensor? dx1, Tensor? dresidual, Tensor? dweight, Tensor? dbias, Tensor? dweight1, "
    "Tensor? dbias1, Tensor? dlayerscale)",
    "residual.backward",
)


def _save_sum_or_terms(args: tuple[Any, ...], results: Results) -> Sequence[Any]:
    """Backward reads the sum if it was returned anyway, and otherwise adds its terms up again."""
    a, total, stats = meta.Forward(*args), results[2], results[5]
    if total is not None:
        args = (a.x0.new_empty(0) if a.layerscale is None else a.x0, None, None, *args[3:])
    return *args, a.x0.shape, total, stats


register_gradient(forward, backward, differentiable=3, save=_save_sum_or_terms)


def _layer_and_rms(suffix: str, returns: str) -> Callable[[Composite], Composite]:
    """Register a function once for each value of its first parameter, `center`."""

    def register(composite: Composite) -> Composite:
        for norm, center in (("layer", True), ("rms", False)):
            public_op(f"dropout_add_{norm}_norm{suffix}", returns)(functools.partial(composite, center))
        return composite

    return register


@_layer_and_rms("", "(Tensor out, Tensor? residual_out, Tensor? mask)")
def basic(
    center: bool, /, x0: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    dropout_p: float, epsilon: float, rowscale: Tensor | None = None, layerscale: Tensor | None = None,
    prenorm: bool = False, residual_in_fp32: bool = False, return_dropout_mask: bool = False, *,
    weight_offset: float = 0.0, out_dtype: torch.dtype | None = None, seed: SymInt | None = None,
) -> Results:  # fmt: skip
    check_probability("dropout_p", dropout_p)
    if rowscale is not None:
        rows, shape = x0.numel() // check_rows("x0", x0), rowscale.shape
        require(
            rowscale.numel() == rows,
            lambda: f"rowscale must have one value for each of the {rows} rows, got {list(shape)}",
        )
        rowscale = rowscale.detach().reshape(x0.shape[:-1])
    out, _, total, mask, _, _ = forward(
        x0, None, residual, weight, bias, None, None, layerscale, rowscale, None, None,
        draw_seed(seed, dropout_p, x0), None, dropout_p, epsilon, center, 1.0, 0, weight_offset, out_dtype,
        residual_in_fp32, prenorm, return_dropout_mask,
    )  # fmt: skip
    return out, total, mask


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


@_layer_and_rms("_subset", "(Tensor out, Tensor? residual_out, Tensor? mask)")
def subset(
    center: bool, /, x0: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    dropout_p: float, epsilon: float, layerscale: Tensor | None = None, x0_subset: Tensor | None = None,
    out_subset: Tensor | None = None, rowscale_const: float = 1.0, out_numrows: SymInt = 0,
    prenorm: bool = False, residual_in_fp32: bool = False, return_dropout_mask: bool = False, *,
    weight_offset: float = 0.0, out_dtype: torch.dtype | None = None, seed: SymInt | None = None,
) -> Results:  # fmt: skip
    if x0_subset is None and out_subset is None:
        return basic(
            center, x0, residual, weight, bias, dropout_p, epsilon, None, layerscale, prenorm,
            residual_in_fp32, return_dropout_mask, weight_offset=weight_offset, out_dtype=out_dtype,
            seed=seed,
        )  # fmt: skip
    if x0_subset is None or out_subset is None:
        given = "out_subset" if x0_subset is None else "x0_subset"
        raise RuntimeError(f"x0_subset and out_subset must be given together, got only {given}")
    check_probability("dropout_p", dropout_p)
    check_at_least("out_numrows", out_numrows, 0)
    width = check_rows("x0", x0)
    out_shape = _shape_like("out_numrows", out_numrows, x0)
    total_shape = _shape_like("the size of x0_subset", x0_subset.numel(), x0) if prenorm else ()
    if residual is not None:
        residual = residual.reshape(-1, check_rows("residual", residual))
    out, _, total, mask, _, _ = forward(
        x0.reshape(-1, width), None, residual, weight, bias, None, None, layerscale, None,
        x0_subset.flatten(), out_subset.flatten(), draw_seed(seed, dropout_p, x0), None, dropout_p, epsilon,
        center, rowscale_const, out_numrows, weight_offset, out_dtype, residual_in_fp32, prenorm,
        return_dropout_mask,
    )  # fmt: skip
    results = ((out, out_shape), (total, total_shape), (mask, x0.shape))
    return tuple(None if result is None else result.view(shape) for result, shape in results)


@_layer_and_rms(
    "_parallel_residual", "(Tensor out0, Tensor? out1, Tensor? residual_out, Tensor? mask0, Tensor? mask1)"
)
def parallel(
    center: bool, /, x0: Tensor, x1: Tensor | None, residual: Tensor | None, weight0: Tensor | None,
    bias0: Tensor | None, weight1: Tensor | None, bias1: Tensor | None, dropout_p: float, epsilon: float,
    prenorm: bool = False, residual_in_fp32: bool = False, return_dropout_mask: bool = False, *,
    weight_offset: float = 0.0, out_dtype: torch.dtype | None = None, seed: SymInt | None = None,
) -> Results:  # fmt: skip
    check_probability("dropout_p", dropout_p)
    check_vectors(check_rows("x0", x0), x0.device, weight0=weight0, bias0=bias0)
    out0, out1, total, mask0, mask1, _ = forward(
        x0, x1, residual, weight0, bias0, weight1, bias1, None, None, None, None,
        draw_seed(seed, dropout_p, x0), None, dropout_p, epsilon, center, 1.0, 0, weight_offset, out_dtype,
        residual_in_fp32, prenorm, return_dropout_mask,
    )  # fmt: skip
    if mask0 is not None and mask1 is None:
        mask1 = torch.ones_like(mask0)
    return out0, out1, total, mask0, mask1
