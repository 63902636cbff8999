"""Ops that only the HSTU layer's own ops call. Those have the gradients, so these need none of their own."""

from ...library.kernel_op import KernelOp
from ...meta.common import Launch, allocate_gradients
from ...meta.hstu import pieces as meta
from ...reference import pieces as reference


def _prepare_silu(a: meta.Silu) -> Launch:
    from ...kernels.rows import silu

    return silu.prepare_backward(a) if isinstance(a, meta.SiluBackward) else silu.prepare_forward(a)


def _prepare_norm_and_skip(a: meta.NormAndSkip) -> Launch:
    from ...kernels.rows import norm

    return norm.prepare_forward(a, meta.NormAndSkipResults)


silu = KernelOp(
    "_silu",
    meta.Silu,
    meta.SiluResults,
    allocate=meta.allocate_silu,
    formula=reference.silu,
    prepare=_prepare_silu,
)
silu_backward = KernelOp(
    "_silu_backward",
    meta.SiluBackward,
    meta.SiluGradients,
    allocate=allocate_gradients,
    formula=reference.silu_gradients,
    prepare=_prepare_silu,
)
norm_and_skip = KernelOp(
    "_norm_and_skip",
    meta.NormAndSkip,
    meta.NormAndSkipResults,
    allocate=meta.allocate_norm_and_skip,
    formula=reference.norm_and_skip,
    prepare=_prepare_norm_and_skip,
)
