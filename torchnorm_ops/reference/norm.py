"""Plain norms: layer, RMS and swish."""

from torch import Tensor

from ..meta.norm import Backward, Forward, Gradients, Results
from .rows import (
    activate,
    activate_grad,
    affine,
    affine_grads,
    arithmetic_dtype,
    rounded,
    standardize,
    standardize_grad,
    sum_rows,
)


def _as_weighted(a: Forward, xhat: Tensor) -> Tensor:
    return rounded(xhat, a.x.dtype if a.round_before_weight else None)


def results(a: Forward) -> Results:
    x = a.x.to(arithmetic_dtype(a.x.dtype))
    xhat, stats = standardize(x, a.eps, a.center)
    normed = affine(_as_weighted(a, xhat), a.weight, a.bias, a.weight_offset)
    y = x * normed.sigmoid() if a.activation == "swish" else activate(normed, a.activation)
    return Results(y, stats)


def gradients(a: Backward) -> Gradients:
    x = a.x.to(arithmetic_dtype(a.x.dtype))
    dnormed = dy = a.dy.to(x.dtype)
    xhat, stats = standardize(x, a.eps, a.center)
    weighted = _as_weighted(a, xhat)
    if a.activation != "none":
        normed = affine(weighted, a.weight, a.bias, a.weight_offset)
        swish = a.activation == "swish"
        dnormed = activate_grad(dy * x, normed, "sigmoid") if swish else activate_grad(dy, normed, "silu")
    dx = standardize_grad(affine(dnormed, a.weight, offset=a.weight_offset), xhat, stats, a.center)
    if a.activation == "swish":
        dx = dx + dy * normed.sigmoid()
    dweight, dbias = affine_grads(dnormed, weighted, x.shape[-1:], a.needs.weight, a.needs.bias)
    dskip_sums = None
    if a.dskip is not None:
        dx, dskip_sums = dx + a.dskip, sum_rows(a.dskip) if a.needs.dskip_sums else None
    return Gradients(x=dx, weight=dweight, bias=dbias, dskip_sums=dskip_sums)
