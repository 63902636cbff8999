"""Row arithmetic that the families share, each step beside its gradient.

On the CPU each pass over memory counts, and new memory more so. Where only values matter, memory is
reused, and ATen's fused backward serves. Neither suits differentiation or vmap.
"""

import math

import torch
from torch import Tensor

from .. import internals
from ..meta.common import columns_a_group


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def narrowed(z: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to that dtype, and keeps its own."""
    if dtype.itemsize >= z.dtype.itemsize:
        return z
    narrow = z.to(dtype)
    if internals.building_aot_package():  # Inductor would drop a plain cast there and back
        narrow = (narrow.view(torch.int16 if dtype.itemsize == 2 else torch.int32) | 0).view(dtype)
    return narrow.to(z.dtype)


def rounded(z: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Rounds the value to that dtype, if there is one, but not its gradient."""
    if dtype is None or dtype.itemsize >= z.dtype.itemsize:
        return z
    return z + (narrowed(z.detach(), dtype) - z).detach()


def in_groups(z: Tensor, group_size: int) -> Tensor:
    """[..., groups, columns]"""
    columns = columns_a_group(group_size, z.shape[-1])
    return z.reshape(*z.shape[:-1], z.shape[-1] // columns, columns)


def multiply_into(scratch: Tensor, factor: Tensor) -> Tensor:
    """The product, in the memory of `scratch` if it may be."""
    writable = not torch.is_grad_enabled() and internals.only_values_matter(scratch, factor)
    return scratch.mul_(factor) if writable else scratch * factor


def standardize(z: Tensor, eps: float, center: bool) -> tuple[Tensor, Tensor]:
    """Normalize the last dimension. Also returns the statistics, [..., (1/σ, mean)]."""
    if center:
        mean = z.mean(-1, keepdim=True)
        z = z - mean
        error = z.mean(-1, keepdim=True)  # of that mean's rounding, which would otherwise be normalized too
        z, mean = z.sub_(error), mean + error
    # As a scalar, a small eps would pass for 0 in ONNX's optimizer, which would drop the addition.
    rstd = torch.rsqrt(
        z.square().mean(-1, keepdim=True) + torch.full((1,), eps, dtype=z.dtype, device=z.device)
    )
    return (multiply_into(z, rstd), torch.cat([rstd, mean], -1)) if center else (z * rstd, rstd)


def restandardize(z: Tensor, saved: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """A centered `standardize`, from its saved statistics if they are precise and need no gradient."""
    if z.dtype != saved.dtype or not internals.only_values_matter(z, saved):
        return standardize(z, eps, center=True)
    stats = saved.view(*z.shape[:-1], 2)
    return (z - stats[..., 1:]).mul_(stats[..., :1]), stats


def standardize_grad(dxhat: Tensor, xhat: Tensor, stats: Tensor, center: bool) -> Tensor:
    dx = torch.addcmul(dxhat, xhat, (dxhat * xhat).mean(-1, keepdim=True), value=-1)
    if center:
        dx = dx - dxhat.mean(-1, keepdim=True)
    return multiply_into(dx, stats[..., :1])


def affine(z: Tensor, weight: Tensor | None, bias: Tensor | None = None, offset: float = 0.0) -> Tensor:
    """z·(weight + offset) + bias. Without the bias, it is its own gradient."""
    if weight is None:
        return z if bias is None else z + bias.to(z.dtype)
    weight = weight.to(z.dtype) + offset if offset else weight.to(z.dtype)
    return z * weight if bias is None else torch.addcmul(bias.to(z.dtype), z, weight)


def affine_grads(
    dz: Tensor, z: Tensor, shape: tuple[int, ...], needs_weight: bool, needs_bias: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of a weight and a bias of this shape, where they are needed."""
    dz = dz[None]  # with nothing to sum, `sum_to_size` would return the incoming gradient itself
    return (dz * z).sum_to_size(shape) if needs_weight else None, dz.sum_to_size(
        shape
    ) if needs_bias else None


def layer_norm_grads(
    dnormed: Tensor,
    xhat: Tensor,
    stats: Tensor,
    weight: Tensor | None,
    shape: tuple[int, ...],
    needs_weight: bool,
    needs_bias: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`standardize_grad` and `affine_grads` together: dx, dweight and dbias."""
    by_column = xhat.shape[-1] == shape[-1] == math.prod(shape)
    if weight is None or not by_column or not internals.only_values_matter(dnormed, xhat, weight):
        dx = standardize_grad(affine(dnormed, weight), xhat, stats, center=True)
        return dx, *affine_grads(dnormed, xhat, shape, needs_weight, needs_bias)
    # Given xhat in place of x, since this kernel's formula cancels when the mean is large.
    rstd, weight = stats[..., :1], weight.flatten().to(xhat.dtype)
    dx, dweight, dbias = torch.ops.aten.native_layer_norm_backward(
        grad_out=dnormed,
        input=xhat,
        normalized_shape=weight.shape,
        mean=rstd.new_zeros(rstd.shape),
        rstd=rstd.new_ones(rstd.shape),
        weight=weight,
        bias=weight,
        output_mask=[True, needs_weight, needs_bias],
    )
    return dx.mul_(rstd), dweight, dbias


def activate(z: Tensor, activation: str) -> Tensor:
    if activation == "none":
        return z
    return torch.nn.functional.silu(z) if activation == "silu" else z.sigmoid()


def activate_grad(dy: Tensor, z: Tensor, activation: str) -> Tensor:
    if activation == "none":
        return dy
    rest = (-z).sigmoid()
    return dy * z.sigmoid() * (1 + z * rest if activation == "silu" else rest)


def sum_rows(z: Tensor) -> Tensor:
    return z.reshape(-1, z.shape[-1]).sum(0, dtype=arithmetic_dtype(z.dtype))
