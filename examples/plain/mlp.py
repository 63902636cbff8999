"""The gated MLP, alone and with its norm."""

import torch.nn.functional as F
from torch import Tensor

from .rows import rms_norm


def gated_mlp(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, *, activation: str = "silu"
) -> Tensor:
    gate = F.linear(x, gate_weight)
    activated = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")
    return F.linear(activated * F.linear(x, up_weight), down_weight)


def rms_norm_mlp(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    eps: float = 1e-6,
    *,
    activation: str = "silu",
    weight_offset: float = 0.0,
) -> Tensor:
    total = x if residual is None else (x + residual).to(residual.dtype)
    normed = rms_norm(total, norm_weight, eps, weight_offset=weight_offset).to(x.dtype)
    return (total + gated_mlp(normed, gate_weight, up_weight, down_weight, activation=activation)).to(
        total.dtype
    )
