"""Ops that only the HSTU layer's own ops call."""

from ..meta.hstu.layer_steps import (
    NormAndSkip,
    NormAndSkipResults,
    Silu,
    SiluBackward,
    SiluGradients,
    SiluResults,
)
from . import norm
from .rows import activate, activate_grad, arithmetic_dtype, sum_rows


def silu(a: Silu) -> SiluResults:
    return SiluResults(activate(a.x, "silu"))


def silu_gradients(a: SiluBackward) -> SiluGradients:
    dx = activate_grad(a.dy, a.x.to(arithmetic_dtype(a.x.dtype)), "silu")
    return SiluGradients(x=dx, dx_sums=sum_rows(dx) if a.needs.dx_sums else None)


def norm_and_skip(a: NormAndSkip) -> NormAndSkipResults:
    return NormAndSkipResults(
        *norm.results(a), skip=a.x.clone() if a.skip_bias is None else a.x + a.skip_bias
    )
