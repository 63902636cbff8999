"""An RMS norm on each side of a residual sum."""

import torch
from torch import Tensor

from ..meta.sandwich import Backward, Forward, Gradients, Results
from .rows import affine, affine_grads, arithmetic_dtype, rounded, standardize, standardize_grad


def _as_weighted(a: Forward, xhat: Tensor) -> Tensor:
    return rounded(xhat, a.x.dtype if a.round_before_weight else None)


def _norm(a: Forward, z: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
    xhat, stats = standardize(z, a.eps, center=False)
    return affine(_as_weighted(a, xhat), weight, offset=a.weight_offset), stats


def _norm_grads(
    a: Forward, dy: Tensor, z: Tensor, weight: Tensor | None, needs_weight: bool
) -> tuple[Tensor, Tensor | None]:
    xhat, stats = standardize(z.to(dy.dtype), a.eps, center=False)
    dweight, _ = affine_grads(dy, _as_weighted(a, xhat), z.shape[-1:], needs_weight, needs_bias=False)
    return standardize_grad(affine(dy, weight, offset=a.weight_offset), xhat, stats, center=False), dweight


def results(a: Forward) -> Results:
    branch, x_stats = _norm(a, a.x.to(arithmetic_dtype(a.x.dtype)), a.weight0)
    total = rounded(branch, a.x.dtype) + a.residual.to(branch.dtype)
    out, stats = _norm(a, rounded(total, a.residual.dtype), a.weight1)
    return Results(out=out, total=total, stats=stats, x_stats=x_stats)


def gradients(a: Backward) -> Gradients:
    dtype = arithmetic_dtype(a.x.dtype)
    dout = torch.zeros_like(a.x, dtype=dtype) if a.dout is None else a.dout.to(dtype)
    dtotal, dweight1 = _norm_grads(a, dout, a.total, a.weight1, a.needs.weight1)
    if a.dtotal is not None:
        dtotal = dtotal + a.dtotal.to(dtype)
    dx, dweight0 = _norm_grads(a, dtotal, a.x, a.weight0, a.needs.weight0)
    return Gradients(x=dx, residual=dtotal, weight0=dweight0, weight1=dweight1)
