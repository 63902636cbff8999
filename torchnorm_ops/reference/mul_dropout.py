"""Norm, multiply, dropout."""

import torch
from torch import Tensor

from ..meta.mul_dropout import PRODUCT_STREAM, U_STREAM, X_STREAM, Backward, Forward, Gradients, Results
from .dropout import Dropout
from .rows import (
    activate,
    activate_grad,
    affine,
    arithmetic_dtype,
    layer_norm_grads,
    multiply_into,
    restandardize,
    standardize,
    sum_rows,
)


def _by_head(a: Forward, z: Tensor) -> Tensor:
    heads = a.heads or 1
    return z.reshape(*z.shape[:-1], heads, z.shape[-1] // heads)


def _parameter_shape(a: Forward) -> tuple[int, int]:
    return (1, a.x.shape[-1]) if a.heads is None else (a.heads, 1)


def _parameters(a: Forward) -> list[Tensor | None]:
    return [None if p is None else p.reshape(_parameter_shape(a)) for p in (a.weight, a.bias)]


def _drop(a: Forward, z: Tensor, stream: int) -> Tensor:
    return Dropout(z, a.seed, a.row_ids, a.p, stream)(z)


def results(a: Forward) -> Results:
    dtype = arithmetic_dtype(a.x.dtype)
    x, u = a.x.to(dtype), a.u.to(dtype)
    weight, bias = _parameters(a)
    normed, stats = standardize(_by_head(a, x), a.eps, center=True)
    normed = affine(normed, weight, bias).reshape(x.shape)
    blocks = [_drop(a, multiply_into(normed, activate(u, a.activation)), PRODUCT_STREAM)]
    if a.concat_x:
        blocks.insert(0, _drop(a, x, X_STREAM))
    if a.concat_u:
        blocks.insert(0, _drop(a, activate(u, "silu" if a.silu_u else "none"), U_STREAM))
    return Results(torch.cat(blocks, -1) if len(blocks) > 1 else blocks[0], stats)


def gradients(a: Backward) -> Gradients:
    dtype = arithmetic_dtype(a.x.dtype)
    x, u = a.x.to(dtype), a.u.to(dtype)
    weight, bias = _parameters(a)
    xhat, stats = restandardize(_by_head(a, x), a.stats, a.eps)
    blocks = a.dy.to(dtype).split(x.shape[-1], -1)

    dproduct = _drop(a, blocks[-1], PRODUCT_STREAM)
    dnormed = _by_head(a, dproduct * activate(u, a.activation))
    dx, dweight, dbias = layer_norm_grads(
        dnormed, xhat, stats, weight, _parameter_shape(a), a.needs.weight, a.needs.bias
    )
    del dnormed
    dx = dx.reshape(x.shape)
    du = activate_grad(multiply_into(affine(xhat, weight, bias).reshape(x.shape), dproduct), u, a.activation)
    if a.concat_x:
        dx = dx + _drop(a, blocks[-2], X_STREAM)
    if a.concat_u:
        du = du + activate_grad(_drop(a, blocks[0], U_STREAM), u, "silu" if a.silu_u else "none")
    return Gradients(
        x=dx,
        u=du,
        weight=dweight,
        bias=dbias,
        du_sums=sum_rows(du) if a.needs.du_sums else None,
        y=results(a).y if a.needs.y else None,
    )
