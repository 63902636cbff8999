"""Row arithmetic that the families share, each step beside its gradient."""

import torch
from torch import Tensor

from ..meta.common import dropout_constants
from .mask import keep_mask


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def standardize(z: Tensor, eps: float, center: bool) -> tuple[Tensor, Tensor]:
    """Normalize the last dimension. Also returns the statistics, [..., (1/σ, mean)]."""
    if center:
        mean = z.mean(-1, keepdim=True)
        z = z - mean
    rstd = torch.rsqrt(z.square().mean(-1, keepdim=True) + eps)
    return z * rstd, torch.cat([rstd, mean], -1) if center else rstd


def standardize_grad(dxhat: Tensor, xhat: Tensor, stats: Tensor, center: bool) -> Tensor:
    dx = torch.addcmul(dxhat, xhat, (dxhat * xhat).mean(-1, keepdim=True), value=-1)
    if center:
        dx = dx - dxhat.mean(-1, keepdim=True)
    return dx * stats[..., :1]


def affine(z: Tensor, weight: Tensor | None, bias: Tensor | None = None, offset: float = 0.0) -> Tensor:
    """z·(weight + offset) + bias. Without the bias, it is its own gradient."""
    if weight is not None:
        z = z * (weight.to(z.dtype) + offset)
    return z if bias is None else z + bias.to(z.dtype)


def affine_grads(dz: Tensor, z: Tensor, shape: tuple[int, ...], needs: list[bool]) -> list[Tensor | None]:
    """The gradients of a weight and a bias of this shape, where they are needed."""
    return [(dz * z).sum_to_size(shape) if needs[0] else None, dz.sum_to_size(shape) if needs[1] else None]


def activate(z: Tensor, activation: str) -> Tensor:
    if activation == "none":
        return z
    return torch.nn.functional.silu(z) if activation == "silu" else z.sigmoid()


def activate_grad(dy: Tensor, z: Tensor, activation: str) -> Tensor:
    if activation == "none":
        return dy
    sigma = z.sigmoid()
    return dy * sigma * (1 + z * (1 - sigma) if activation == "silu" else 1 - sigma)


class Dropout:
    """One stream of the mask, for tensors shaped like `like`. Applying it is its own gradient."""

    def __init__(self, like: Tensor, seed: Tensor | None, row_ids: Tensor | None, p: float, stream: int):
        threshold, self.scale = dropout_constants(p)
        self.keep = (
            None if seed is None else keep_mask(like, seed, row_ids, stream, threshold).to(torch.uint8)
        )

    def __call__(self, z: Tensor) -> Tensor:
        if self.keep is None:
            return z
        # This is where(keep, z, 0), which on the CPU is not vectorized and takes five times as long.
        kept: Tensor = torch.ops.aten.threshold_backward(z, self.keep.to(z.dtype), 0)
        return kept * self.scale
