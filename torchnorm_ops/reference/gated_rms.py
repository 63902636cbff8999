"""RMS norm by groups of columns, with a gate before or after it."""

from torch import Tensor

from ..meta.gated_rms import Backward, Forward, Gradients, Results
from .rows import (
    activate,
    activate_grad,
    affine,
    affine_grads,
    arithmetic_dtype,
    in_groups,
    rounded,
    standardize,
    standardize_grad,
)


def _factors(a: Forward, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Before the norm and after it. The activated gate is one of them."""
    factor = None if a.gate is None else activate(a.gate.to(x.dtype), a.activation)
    return (None, factor) if a.norm_before_gate else (factor, None)


def _as_weighted(a: Forward, xhat: Tensor) -> Tensor:
    return rounded(xhat, a.x.dtype if a.round_before_weight else None).reshape(a.x.shape)


def results(a: Forward) -> Results:
    x = a.x.to(arithmetic_dtype(a.x.dtype))
    before, after = _factors(a, x)
    xhat, stats = standardize(in_groups(affine(x, before), a.group_size), a.eps, center=False)
    return Results(affine(affine(_as_weighted(a, xhat), a.weight, offset=a.weight_offset), after), stats)


def gradients(a: Backward) -> Gradients:
    x = a.x.to(arithmetic_dtype(a.x.dtype))
    dy, (before, after) = a.dy.to(x.dtype), _factors(a, x)
    xhat, stats = standardize(in_groups(affine(x, before), a.group_size), a.eps, center=False)
    weighted, dnormed = _as_weighted(a, xhat), affine(dy, after)
    dweight, _ = affine_grads(dnormed, weighted, x.shape[-1:], a.needs.weight, needs_bias=False)
    dxhat = in_groups(affine(dnormed, a.weight, offset=a.weight_offset), a.group_size)
    dz = standardize_grad(dxhat, xhat, stats, center=False).reshape(x.shape)
    dgate = None
    if a.gate is not None and a.needs.gate:
        dfactor = dy * affine(weighted, a.weight, offset=a.weight_offset) if a.norm_before_gate else dz * x
        dgate = activate_grad(dfactor, a.gate.to(x.dtype), a.activation)
    return Gradients(x=affine(dz, before), gate=dgate, weight=dweight)
