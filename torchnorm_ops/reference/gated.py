"""Norm, multiply, dropout."""

import torch
from torch import Tensor

from ..meta.common import Results
from ..meta.gated import PRODUCT_STREAM, U_STREAM, X_STREAM, Backward, Forward
from .rows import (
    Dropout,
    activate,
    activate_grad,
    affine,
    affine_grads,
    arithmetic_dtype,
    standardize,
    standardize_grad,
)


def _by_head(a: Forward, z: Tensor) -> Tensor:
    heads = a.heads or 1
    return z.unflatten(-1, (heads, z.shape[-1] // heads))


def _parameter_shape(a: Forward) -> tuple[int, int]:
    return (1, a.x.shape[-1]) if a.heads is None else (a.heads, 1)


def _parameters(a: Forward) -> list[Tensor | None]:
    return [None if p is None else p.reshape(_parameter_shape(a)) for p in (a.weight, a.bias)]


def _drop(a: Forward, z: Tensor, stream: int) -> Tensor:
    return Dropout(z, a.seed, a.row_ids, a.p, stream)(z)


def forward(a: Forward) -> Results:
    dtype = arithmetic_dtype(a.x.dtype)
    x, u = a.x.to(dtype), a.u.to(dtype)
    weight, bias = _parameters(a)
    xhat, stats = standardize(_by_head(a, x), a.eps, center=True)
    blocks = [_drop(a, affine(xhat, weight, bias).flatten(-2) * activate(u, a.activation), PRODUCT_STREAM)]
    if a.concat_x:
        blocks.insert(0, _drop(a, x, X_STREAM))
    if a.concat_u:
        blocks.insert(0, _drop(a, activate(u, "silu" if a.silu_u else "none"), U_STREAM))
    return torch.cat(blocks, -1) if len(blocks) > 1 else blocks[0], stats


def backward(a: Backward) -> Results:
    dtype = arithmetic_dtype(a.x.dtype)
    x, u = a.x.to(dtype), a.u.to(dtype)
    weight, bias = _parameters(a)
    xhat, stats = standardize(_by_head(a, x), a.eps, center=True)
    blocks = a.dy.to(dtype).split(x.shape[-1], -1)

    dproduct = _drop(a, blocks[-1], PRODUCT_STREAM)
    du = activate_grad(dproduct * affine(xhat, weight, bias).flatten(-2), u, a.activation)
    dnormed = _by_head(a, dproduct * activate(u, a.activation))
    dx = standardize_grad(affine(dnormed, weight), xhat, stats, center=True).flatten(-2)
    if a.concat_x:
        dx = dx + _drop(a, blocks[-2], X_STREAM)
    if a.concat_u:
        du = du + activate_grad(_drop(a, blocks[0], U_STREAM), u, "silu" if a.silu_u else "none")
    return dx, du, *affine_grads(dnormed, xhat, _parameter_shape(a), a.needs[2:])
