"""A diffusion transformer with adaLN-Zero blocks, as in DiT.

A branch's gated add is fused into the next norm. So a block starts by adding the MLP of the one before.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import training


@dataclass(frozen=True)
class Config:
    width: int = 128
    heads: int = 4
    layers: int = 2
    patches: int = 64
    patch_width: int = 16  # a patch's pixels times their channels
    plain: bool = False


class Stream(NamedTuple):
    """Its value is residual + gate·branch, a sum that is left to the next norm."""

    residual: Tensor
    branch: Tensor | None = None
    gate: Tensor | None = None


def add_and_norm(stream: Stream, scale: Tensor, shift: Tensor, plain: bool) -> tuple[Tensor, Tensor]:
    """The stream's modulated norm, and its value."""
    ops = training.ops(plain)
    if stream.branch is None:
        return ops.modulated_layer_norm(stream.residual, scale=scale, shift=shift), stream.residual
    return ops.add_modulated_layer_norm(
        stream.branch, stream.residual, gate=stream.gate, scale=scale, shift=shift
    )


class Modulation(nn.Linear):
    """Projects the condition to `count` modulators of [batch, 1, width], which the ops read in place."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__(width, count * width)
        # Closed gates make each block start as the identity.
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, condition: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return super().forward(F.silu(condition)).unsqueeze(1).split(self.in_features, -1)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv, self.out = nn.Linear(config.width, 3 * config.width), nn.Linear(config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = [t.transpose(1, 2) for t in self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)]
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.plain, width = config.plain, config.width
        self.modulation = Modulation(width, count=6)
        self.attention = Attention(config)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, stream: Stream, condition: Tensor) -> Stream:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition)
        x, residual = add_and_norm(stream, scale, shift, self.plain)
        x, residual = add_and_norm(
            Stream(residual, self.attention(x), gate), mlp_scale, mlp_shift, self.plain
        )
        return Stream(residual, self.mlp(x), mlp_gate)


class DiT(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.plain = config.plain
        self.embedding = nn.Linear(config.patch_width, config.width)
        self.positions = nn.Parameter(0.02 * torch.randn(config.patches, config.width))
        self.layers = nn.ModuleList([Block(config) for _ in range(config.layers)])
        self.modulation = Modulation(config.width, count=2)
        self.head = nn.Linear(config.width, config.patch_width)

    def forward(self, patches: Tensor, condition: Tensor) -> Tensor:
        """A prediction for each patch. `condition`, [batch, width], embeds the timestep and the class."""
        stream = Stream(self.embedding(patches) + self.positions)
        for block in self.layers:
            stream = block(stream, condition)
        shift, scale = self.modulation(condition)
        x, _ = add_and_norm(stream, scale, shift, self.plain)
        return self.head(x)
