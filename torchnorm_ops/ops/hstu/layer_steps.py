"""Ops that only the HSTU layer's own ops call. Those have the gradients, so these need none of their own."""

from types import ModuleType

from ... import internals
from ...library import kernel_op
from ...library.kernel_op import KernelOp
from ...meta.common import Launch, allocate_gradients
from ...meta.hstu import layer_steps as meta
from ...reference import layer_steps as reference


def _prepare_silu(a: meta.Silu) -> Launch:
    from ...kernels.rows import silu

    return silu.prepare_backward(a) if isinstance(a, meta.SiluBackward) else silu.prepare_forward(a)


def _prepare_norm_and_skip(a: meta.NormAndSkip) -> Launch:
    from ...kernels.rows import norm

    return norm.prepare_forward(a, meta.NormAndSkipResults)


def _product_kernel() -> ModuleType:
    from ...kernels import product

    return product


def product_takes_silu(a: meta.ProductAndSilu) -> bool:
    """Whether `product_and_silu` can serve this call, and beats PyTorch's product followed by `silu`."""
    is_packaged = internals.is_traced(a.x) and internals.building_aot_package()
    return kernel_op.uses_kernels(a.x) and not is_packaged and _product_kernel().suits(a)


product_and_silu = KernelOp(
    "_product_and_silu",
    meta.ProductAndSilu,
    meta.ProductAndSiluResults,
    allocate=meta.allocate_product_and_silu,
    formula=reference.product_and_silu,
    prepare=lambda a: _product_kernel().prepare(a),
    is_traceable=lambda a: False,
)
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
