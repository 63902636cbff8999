"""A decoder with the blocks of Gemma 3, all of them with global attention.

Gemma has a norm on each side of a branch. One op does the norm after a branch, the add, and the norm before
the next. So a block ends with the input norm of the block after it, or with the model's final norm.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import training

NORM = {"eps": 1e-6, "weight_offset": 1.0}  # Gemma's norms multiply by 1 + weight


@dataclass(frozen=True)
class Config:
    width: int = 128
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 32
    mlp_width: int = 512
    layers: int = 2
    context: int = 64
    vocabulary: int = 256
    rope_base: float = 1e6
    plain: bool = False


def norm_weight(width: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(width))


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.plain, self.head_counts = config.plain, [config.heads, config.kv_heads, config.kv_heads]
        self.qkv = nn.Linear(config.width, sum(self.head_counts) * config.head_size, bias=False)
        self.q_norm, self.k_norm = norm_weight(config.head_size), norm_weight(config.head_size)
        self.out = nn.Linear(config.heads * config.head_size, config.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ops = training.ops(self.plain)
        # These are views of the projection, which the op reads in place.
        q, k, v = self.qkv(x).unflatten(-1, (sum(self.head_counts), -1)).split(self.head_counts, -2)
        q = ops.rms_norm_rope(q, self.q_norm, cos, sin, **NORM)
        k = ops.rms_norm_rope(k, self.k_norm, cos, sin, **NORM)
        q, k, v = [t.transpose(1, 2) for t in (q, k, v)]
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(attended.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.plain = config.plain
        self.gate = nn.Linear(config.width, config.mlp_width, bias=False)
        self.up = nn.Linear(config.width, config.mlp_width, bias=False)
        self.down = nn.Linear(config.mlp_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        weights = self.gate.weight, self.up.weight, self.down.weight
        return training.ops(self.plain).gated_mlp(x, *weights, activation="gelu_tanh")


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.plain, self.attention, self.mlp = config.plain, Attention(config), MLP(config)
        self.after_attention, self.before_mlp = norm_weight(config.width), norm_weight(config.width)
        self.after_mlp, self.before_next = norm_weight(config.width), norm_weight(config.width)

    def forward(self, x: Tensor, residual: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Takes and returns the residual stream's norm, and the stream itself."""
        ops = training.ops(self.plain)
        x = self.attention(x, cos, sin)
        x, residual = ops.sandwich_rms_norm(x, residual, self.after_attention, self.before_mlp, **NORM)
        return ops.sandwich_rms_norm(self.mlp(x), residual, self.after_mlp, self.before_next, **NORM)


class Gemma(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocabulary, config.width)
        nn.init.normal_(self.tokens.weight, std=0.02)  # it is also the head, whose logits should start small
        self.before_first = norm_weight(config.width)
        self.layers = nn.ModuleList([Block(config) for _ in range(config.layers)])
        frequencies = config.rope_base ** -(torch.arange(0, config.head_size, 2) / config.head_size)
        angles = torch.outer(torch.arange(config.context), frequencies).repeat(1, 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """Logits for the token after each one."""
        cos, sin = self.cos[: tokens.shape[1]], self.sin[: tokens.shape[1]]
        residual = self.tokens(tokens) * self.config.width**0.5
        x = training.ops(self.config.plain).rms_norm(residual, self.before_first, **NORM)
        for block in self.layers:
            x, residual = block(x, residual, cos, sin)
        return F.linear(x, self.tokens.weight)
