"""Ops that only the HSTU layer's own ops call. Those have the gradients, so these need none of their own."""

from ... import backends, internals
from ...library import kernel_op
from ...library.family import from_kernels
from ...library.kernel_op import KernelOp
from ...meta.common import allocate_gradients
from ...meta.hstu import layer_steps as meta
from ...reference import layer_steps as reference

_why_not_product = from_kernels("product.why_not")


def product_takes_silu(a: meta.ProductAndSilu) -> bool:
    """Whether `product_and_silu` can serve this call, and beats PyTorch's matmul followed by `silu`."""
    if not kernel_op.uses_kernels(a.x):
        return False
    why_not = "an AOTInductor package cannot embed it" if internals.is_packaged(a.x) else _why_not_product(a)
    return backends.serves("hopper_matmul", "the projection", why_not)


product_and_silu = KernelOp(
    "_product_and_silu",
    meta.ProductAndSilu,
    meta.ProductAndSiluResults,
    allocate=meta.allocate_product_and_silu,
    formula=reference.product_and_silu,
    prepare=from_kernels("product.prepare"),
    is_traceable=lambda a: False,
)
silu = KernelOp(
    "_silu",
    meta.Silu,
    meta.SiluResults,
    allocate=meta.allocate_silu,
    formula=reference.silu,
    prepare=from_kernels("rows.silu.prepare_forward"),
)
silu_backward = KernelOp(
    "_silu_backward",
    meta.SiluBackward,
    meta.SiluGradients,
    allocate=allocate_gradients,
    formula=reference.silu_gradients,
    prepare=from_kernels("rows.silu.prepare_backward"),
)
norm_and_skip = KernelOp(
    "_norm_and_skip",
    meta.NormAndSkip,
    meta.NormAndSkipResults,
    allocate=meta.allocate_norm_and_skip,
    formula=reference.norm_and_skip,
    prepare=from_kernels("rows.norm.prepare_with_skip"),
)
