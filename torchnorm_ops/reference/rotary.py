"""RMS norm of queries or keys, followed by a rotary embedding."""

from torch import Tensor

from ..meta.rotary import Backward, Forward, Gradients, Results
from .rope import check_positions, rotate, table_gradients
from .rows import affine, affine_grads, arithmetic_dtype, rounded, standardize, standardize_grad


def _as_rows(a: Forward, z: Tensor) -> Tensor:
    return z.reshape(*z.shape[:-2], z.shape[-2] * z.shape[-1]) if a.across_heads else z


def _as_weighted(a: Forward, xhat: Tensor) -> Tensor:
    return rounded(xhat, a.x.dtype if a.round_before_weight else None).reshape(a.x.shape)


def results(a: Forward) -> Results:
    check_positions(a)
    xhat, stats = standardize(_as_rows(a, a.x.to(arithmetic_dtype(a.x.dtype))), a.eps, center=False)
    return Results(rotate(a, affine(_as_weighted(a, xhat), a.weight, offset=a.weight_offset)), stats)


def _table_gradients(a: Backward, xhat: Tensor) -> tuple[Tensor, Tensor]:
    normed = affine(_as_weighted(a, xhat), a.weight, offset=a.weight_offset)
    return table_gradients(a, normed, a.dy.to(xhat.dtype))


def gradients(a: Backward) -> Gradients:
    xhat, stats = standardize(_as_rows(a, a.x.to(arithmetic_dtype(a.x.dtype))), a.eps, center=False)
    dnormed, dweight = rotate(a, a.dy.to(xhat.dtype), transposed=True), None
    if a.weight is not None:
        dweight, _ = affine_grads(dnormed, _as_weighted(a, xhat), a.weight.shape, a.needs.weight, False)
    dxhat = _as_rows(a, affine(dnormed, a.weight, offset=a.weight_offset))
    dcos, dsin = _table_gradients(a, xhat) if a.needs.cos or a.needs.sin else (None, None)
    return Gradients(x=standardize_grad(dxhat, xhat, stats, center=False), weight=dweight, cos=dcos, sin=dsin)
