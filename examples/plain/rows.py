"""The plain norms, and those with dropout."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float = 1e-5) -> Tensor:
    weight, bias = [None if t is None else t.to(x.dtype) for t in (weight, bias)]
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float = 1e-5, *, weight_offset: float = 0.0) -> Tensor:
    if weight is not None and weight_offset:  # a 16-bit sum would lose most of a small weight
        return F.rms_norm(x.float(), x.shape[-1:], weight.float() + weight_offset, eps).to(x.dtype)
    return F.rms_norm(x, x.shape[-1:], None if weight is None else weight.to(x.dtype), eps)


def swish_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    return x * layer_norm(x, weight, bias, eps).sigmoid()


def layer_norm_mul_dropout(
    x: Tensor,
    u: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    p: float,
    training: bool,
    concat_ux: bool = False,
) -> Tensor:
    y = layer_norm(x, weight, bias, eps) * u
    return F.dropout(torch.cat([u, x, y], -1) if concat_ux else y, p, training)


def group_norm_mul_dropout(
    x: Tensor,
    u: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    p: float,
    training: bool,
    concat_ux: bool,
    num_heads: int,
) -> Tensor:
    y = F.group_norm(x.unflatten(1, (num_heads, -1)), num_heads, weight, bias, eps).flatten(1) * u
    return F.dropout(torch.cat([u, x, y], -1) if concat_ux else y, p, training)


def _add(branch: Tensor, residual: Tensor | None, residual_in_fp32: bool) -> Tensor:
    if residual is not None:
        return branch + residual
    return branch.float() if residual_in_fp32 else branch


def dropout_add_layer_norm(
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    p: float,
    eps: float,
    *,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
) -> tuple[Tensor, Tensor | None, None]:
    total = _add(F.dropout(x0, p), residual, residual_in_fp32)
    return layer_norm(total, weight, bias, eps).to(x0.dtype), total if prenorm else None, None


def dropout_add_layer_norm_subset(
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    p: float,
    eps: float,
    *,
    x0_subset: Tensor,
    out_subset: Tensor,
    rowscale_const: float,
    out_numrows: int,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
) -> tuple[Tensor, Tensor | None, None]:
    def sources(subset: Tensor, rows: int) -> Tensor:
        places = torch.arange(subset.numel(), device=subset.device)
        return places.new_zeros(rows + 1).scatter(0, subset.flatten().long(), places)[1:]

    width, shape = x0.shape[-1], (-1, *x0.shape[1:])
    branch = F.dropout(x0 * rowscale_const, p).view(-1, width)
    total = (
        _add(branch.new_zeros(x0_subset.numel(), width), None, residual_in_fp32)
        if residual is None
        else residual
    )
    total = total.view(-1, width).index_add(0, sources(x0_subset, len(branch)), branch.to(total.dtype))
    out = layer_norm(total.index_select(0, sources(out_subset, out_numrows)), weight, bias, eps)
    return out.to(x0.dtype).view(shape), total.view(shape) if prenorm else None, None


def dropout_add_layer_norm_parallel_residual(
    x0: Tensor,
    x1: Tensor | None,
    residual: Tensor | None,
    weight0: Tensor,
    bias0: Tensor,
    weight1: Tensor | None,
    bias1: Any,
    p: float,
    eps: float,
    *,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None, None, None]:
    branch = F.dropout(x0, p) if x1 is None else F.dropout(x0, p) + F.dropout(x1, p)
    total = _add(branch, residual, residual_in_fp32)
    out1 = None if weight1 is None else layer_norm(total, weight1, bias1, eps).to(x0.dtype)
    return layer_norm(total, weight0, bias0, eps).to(x0.dtype), out1, total if prenorm else None, None, None
