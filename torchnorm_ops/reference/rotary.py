"""RMS norm of queries or keys, followed by a rotary embedding."""

import torch
from torch import Tensor

from ..meta.rotary import Backward, Forward, Gradients, Results
from .rows import affine, affine_grads, arithmetic_dtype, rounded, standardize, standardize_grad


def _as_rows(a: Forward, z: Tensor) -> Tensor:
    return z.reshape(*z.shape[:-2], z.shape[-2] * z.shape[-1]) if a.across_heads else z


def _as_weighted(a: Forward, xhat: Tensor) -> Tensor:
    return rounded(xhat, a.x.dtype if a.round_before_weight else None).reshape(a.x.shape)


def _quarter_turn(z: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        return torch.stack([-z[..., 1::2], z[..., ::2]], -1).reshape(z.shape)
    half = z.shape[-1] // 2
    return torch.cat([-z[..., half:], z[..., :half]], -1)


def _rotate(a: Forward, z: Tensor, transposed: bool = False) -> Tensor:
    cos, sin = [table.to(z.dtype).unsqueeze(-2) for table in (a.cos, a.sin)]
    part, rest = z.split([cos.shape[-1], z.shape[-1] - cos.shape[-1]], -1)
    if transposed:
        return torch.cat([part * cos - _quarter_turn(part * sin, a.interleaved), rest], -1)
    return torch.cat([part * cos + _quarter_turn(part, a.interleaved) * sin, rest], -1)


def results(a: Forward) -> Results:
    xhat, stats = standardize(_as_rows(a, a.x.to(arithmetic_dtype(a.x.dtype))), a.eps, center=False)
    return Results(_rotate(a, affine(_as_weighted(a, xhat), a.weight, offset=a.weight_offset)), stats)


def _table_gradients(a: Backward, xhat: Tensor) -> tuple[Tensor, Tensor]:
    normed = affine(_as_weighted(a, xhat), a.weight, offset=a.weight_offset)
    normed, dy = [z.narrow(-1, 0, a.cos.shape[-1]) for z in (normed, a.dy.to(xhat.dtype))]
    return (dy * normed).sum(-2), (dy * _quarter_turn(normed, a.interleaved)).sum(-2)


def gradients(a: Backward) -> Gradients:
    xhat, stats = standardize(_as_rows(a, a.x.to(arithmetic_dtype(a.x.dtype))), a.eps, center=False)
    dnormed, dweight = _rotate(a, a.dy.to(xhat.dtype), transposed=True), None
    if a.weight is not None:
        dweight, _ = affine_grads(dnormed, _as_weighted(a, xhat), a.weight.shape, a.needs.weight, False)
    dxhat = _as_rows(a, affine(dnormed, a.weight, offset=a.weight_offset))
    dcos, dsin = _table_gradients(a, xhat) if a.needs.cos or a.needs.sin else (None, None)
    return Gradients(x=standardize_grad(dxhat, xhat, stats, center=False), weight=dweight, cos=dcos, sin=dsin)
