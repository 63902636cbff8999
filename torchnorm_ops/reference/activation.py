"""The MLP's gated activation. Both kinds are z·σ(logit(z)), which does not cancel as 1 + tanh would."""

import math

from torch import Tensor

from ..meta.mlp.activation import Backward, Forward, Gradients, Results
from .rows import arithmetic_dtype

_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


def _logit_and_slope(z: Tensor, activation: str) -> tuple[Tensor, Tensor | float]:
    if activation == "silu":
        return z, 1.0
    square = z.clamp(-20, 20).square()  # σ is 0 or 1 by then, and an infinite slope would give NaN
    return z * (_LINEAR + _CUBIC * square), _LINEAR + 3 * _CUBIC * square


def results(a: Forward) -> Results:
    gate = a.gate.to(arithmetic_dtype(a.gate.dtype))
    logit, _ = _logit_and_slope(gate, a.activation)
    return Results(gate * logit.sigmoid() * a.up)


def gradients(a: Backward) -> Gradients:
    gate = a.gate.to(arithmetic_dtype(a.gate.dtype))
    logit, slope = _logit_and_slope(gate, a.activation)
    sigma = logit.sigmoid()
    activated = gate * sigma
    return Gradients(
        gate=(sigma + activated * (-logit).sigmoid() * slope) * a.up * a.dhidden,
        up=activated * a.dhidden,
        recomputed=activated * a.up if a.needs.recomputed else None,
    )
