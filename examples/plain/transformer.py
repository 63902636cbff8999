"""The adaptive, gated, rotary and sandwich norms."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .rows import layer_norm, rms_norm

Norm = Callable[[Tensor, Tensor | None, Tensor | None, float], Tensor]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "sigmoid": torch.sigmoid}


def _rms_norm_with_bias(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    out = rms_norm(x, weight, eps)
    return out if bias is None else out + bias


def _modulated(
    norm: Norm,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    out = norm(x, weight, bias, eps)
    if scale is not None:
        out = out * (1 + scale)
    if shift is not None:
        out = out + shift
    return out.to(out_dtype or x.dtype)


def _add_modulated(
    norm: Norm,
    x: Tensor,
    residual: Tensor,
    gate: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    total = (residual + (x if gate is None else gate * x)).to(residual.dtype)
    return _modulated(norm, total, scale, shift, weight, bias, eps, out_dtype=out_dtype or x.dtype), total


modulated_layer_norm = functools.partial(_modulated, layer_norm)
modulated_rms_norm = functools.partial(_modulated, _rms_norm_with_bias)
add_modulated_layer_norm = functools.partial(_add_modulated, layer_norm)
add_modulated_rms_norm = functools.partial(_add_modulated, _rms_norm_with_bias)


def _grouped_rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, size: int, weight_offset: float
) -> Tensor:
    """Over each run of `size` columns, with a weight for every column."""
    if size in (-1, x.shape[-1]):
        return rms_norm(x, weight, eps, weight_offset=weight_offset)
    out = rms_norm(x.unflatten(-1, (-1, size)), None, eps).flatten(-2)
    return out if weight is None else out * (weight + weight_offset)


def gated_rms_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    group_size: int = -1,
    norm_before_gate: bool = True,
    activation: str = "silu",
    weight_offset: float = 0.0,
) -> Tensor:
    def gated(z: Tensor) -> Tensor:
        return z if gate is None else z * ACTIVATIONS[activation](gate)

    def norm(z: Tensor) -> Tensor:
        return _grouped_rms_norm(z, weight, eps, group_size, weight_offset)

    return (gated(norm(x)) if norm_before_gate else norm(gated(x))).to(x.dtype)


def _quarter_turn(z: Tensor, interleaved: bool) -> Tensor:
    """Each pair of columns (a, b) becomes (−b, a)."""
    if interleaved:
        a, b = z.unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack([-b, a], -1).flatten(-2)
    a, b = z.chunk(2, -1)
    return torch.cat([-b, a], -1)


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    half_tables: bool = False,
    positions: Tensor | None = None,
) -> Tensor:
    def for_each_column(table: Tensor) -> Tensor:
        table = table if positions is None else table[positions]
        if half_tables:
            table = table.repeat_interleave(2, -1) if interleaved else torch.cat([table, table], -1)
        return table.unsqueeze(-2)

    cos, sin = for_each_column(cos), for_each_column(sin)

    def rotated(z: Tensor) -> Tensor:
        return (z * cos + _quarter_turn(z, interleaved) * sin).to(x.dtype)

    if cos.shape[-1] == x.shape[-1]:
        return rotated(x)
    rotary, rest = x.split([cos.shape[-1], x.shape[-1] - cos.shape[-1]], -1)
    return torch.cat([rotated(rotary), rest], -1)


def rms_norm_rope(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    interleaved: bool = False,
    across_heads: bool = False,
    weight_offset: float = 0.0,
    half_tables: bool = False,
    positions: Tensor | None = None,
) -> Tensor:
    heads, size = x.shape[-2:]
    if across_heads or (weight is not None and weight.numel() > size):
        weight = None if weight is None else weight.view(-1, size).expand(heads, size).flatten()
        group_size = -1 if across_heads else size
        normed = _grouped_rms_norm(x.flatten(-2), weight, eps, group_size, weight_offset).view(x.shape)
    else:
        normed = rms_norm(x, weight, eps, weight_offset=weight_offset)
    out = rope(normed, cos, sin, interleaved=interleaved, half_tables=half_tables, positions=positions)
    return out.to(x.dtype)


def sandwich_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight0: Tensor | None,
    weight1: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    total = (residual + rms_norm(x, weight0, eps, weight_offset=weight_offset)).to(residual.dtype)
    return rms_norm(total, weight1, eps, weight_offset=weight_offset).to(x.dtype), total
