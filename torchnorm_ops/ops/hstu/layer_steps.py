"""Ops that only the HSTU layer's own ops call. Those have the gradients, so these need none of their own."""

import torch
from torch import Tensor

from ...library.family import from_kernels
from ...library.kernel_op import KernelOp
from ...library.matmul_op import MatmulOp, run_into
from ...meta.common import allocate_gradients
from ...meta.hstu import layer_steps as meta
from ...reference import layer_steps as reference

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


def product(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    return torch.mm(x, weight, out=out) if bias is None else torch.addmm(bias, x, weight, out=out)


def _product_and_silu(a: meta.ProductAndSilu, into: meta.ProductAndSiluResults) -> meta.ProductAndSiluResults:
    y = product(a.x, a.weight, a.bias, out=into.y)
    return meta.ProductAndSiluResults(y, *run_into(silu, meta.Silu(y[:, a.plain_columns :]), into.silu_y))


product_and_silu = MatmulOp(
    "_product_and_silu",
    meta.ProductAndSilu,
    meta.ProductAndSiluResults,
    allocate=meta.allocate_product_and_silu,
    separately=_product_and_silu,
)
