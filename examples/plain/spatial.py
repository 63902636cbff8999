"""The norms of images and videos."""

import torch.nn.functional as F
from torch import Tensor


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(*values.shape, *[1] * (x.dim() - 2))


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    silu: bool = False,
) -> Tensor:
    y = F.group_norm(x, num_groups, weight, bias, eps)
    y = y if scale is None else y * (1 + _by_channel(scale, x))
    y = y if shift is None else y + _by_channel(shift, x)
    return F.silu(y) if silu else y


def channel_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    center: bool = True,
    silu: bool = False,
) -> Tensor:
    z = x.float() - x.float().mean(1, keepdim=True) if center else x.float()
    y = z * (z.square().mean(1, keepdim=True) + eps).rsqrt()
    y = y if weight is None else y * _by_channel(weight, x)
    y = y if bias is None else y + _by_channel(bias, x)
    return (F.silu(y) if silu else y).to(x.dtype)
