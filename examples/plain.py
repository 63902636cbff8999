"""The ops as one would write them without this package, with the options that the examples use.

Passed to a model in place of `torch.ops.normops`, this module makes its plain-PyTorch twin.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float = 1e-5) -> Tensor:
    weight, bias = [None if t is None else t.to(x.dtype) for t in (weight, bias)]
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-5) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps)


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


def hstu_mha(
    max_seq_len: int,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    causal: bool = True,
    *,
    key_ranges: Tensor | None = None,
    position_bias: Tensor | None = None,
    time_bias: Tensor | None = None,
    time_boundaries: Any = None,
    query_times: Any = None,
    key_times: Any = None,
) -> Tensor:
    """Attention on a batch padded to `max_seq_len`, with a dense mask and a dense bias."""
    index = torch.arange(max_seq_len, device=q.device)
    rows = torch.where(index < seq_offsets.diff()[:, None], seq_offsets[:-1, None] + index, len(q))

    def padded(jagged: Tensor) -> Tensor:
        """[tokens, m, n] becomes [batch, m, max_seq_len, n]."""
        table = F.pad(jagged.flatten(1), (0, 0, 0, 1))
        return F.embedding(rows, table, padding_idx=-1).unflatten(2, jagged.shape[1:]).transpose(1, 2)

    def look_up(table: Tensor, entries: Tensor) -> Tensor:
        return table.index_select(0, entries.flatten()).view_as(entries).to(q.dtype)

    scores = padded(q) @ padded(k).mT * alpha
    if position_bias is not None:
        reach = len(position_bias) // 2
        scores = scores + look_up(position_bias, (index - index[:, None]).clamp(-reach, reach) + reach)
    if time_bias is not None:
        gaps = padded(query_times[:, None, None]) - padded(key_times[:, None, None]).mT
        scores = scores + look_up(time_bias, torch.bucketize(gaps.abs(), time_boundaries, right=True))
    weights = F.silu(scores)
    if causal:
        weights = weights * (index[:, None] >= index)
    if key_ranges is not None:
        start, end = padded(key_ranges).split(1, -1)
        weights = weights * ((start <= index) & (index < end)).any(1, keepdim=True)
    out = (weights / max_seq_len @ padded(v)).transpose(1, 2).flatten(0, 1)
    token = torch.arange(len(q), device=q.device)
    sequence = torch.searchsorted(seq_offsets, token, right=True) - 1
    place = sequence * max_seq_len + token - seq_offsets[sequence]
    real = token < seq_offsets[-1]
    return out.index_select(0, place * real) * real[:, None, None]


def _mask_and_bias(options: dict[str, Any]) -> dict[str, Any]:
    """Those of a larger op's options that `hstu_mha` takes."""
    times = ("time_bias", "time_boundaries", "query_times", "key_times")
    return {
        name: options[name] for name in ("causal", "key_ranges", "position_bias", *times) if name in options
    }


def hstu_preprocess_and_attention(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    norm_eps: float,
    num_heads: int,
    attn_dim: int,
    hidden_dim: int,
    uvqk_weight: Tensor,
    uvqk_bias: Tensor | None,
    max_seq_len: int,
    seq_offsets: Tensor,
    attn_alpha: float,
    *,
    silu_qkv: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    uvqk = F.linear(layer_norm(x, norm_weight, norm_bias, norm_eps), uvqk_weight.T, uvqk_bias)
    u, *vqk = uvqk.split([num_heads * size for size in (hidden_dim, hidden_dim, attn_dim, attn_dim)], 1)
    v, q, k = [(F.silu(t) if silu_qkv else t).unflatten(1, (num_heads, -1)) for t in vqk]
    attn = hstu_mha(max_seq_len, attn_alpha, q, k, v, seq_offsets, **_mask_and_bias(options))
    return F.silu(u), attn.flatten(1), k, v


def hstu_compute_output(
    attn: Tensor,
    u: Tensor,
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    norm_eps: float,
    output_weight: Tensor,
    num_heads: int,
    linear_dim: int,
    p: float,
    training: bool,
    concat_ux: bool,
    **unused: Any,
) -> Tensor:
    return (
        x
        + layer_norm_mul_dropout(attn, u, norm_weight, norm_bias, norm_eps, p, training, concat_ux)
        @ output_weight
    )


def hstu_layer(
    x: Tensor,
    seq_offsets: Tensor,
    scaling_seqlen: int,
    input_norm_weight: Tensor | None,
    input_norm_bias: Tensor | None,
    uvqk_weight: Tensor,
    uvqk_bias: Tensor | None,
    output_norm_weight: Tensor | None,
    output_norm_bias: Tensor | None,
    output_weight: Tensor,
    num_heads: int,
    attn_dim: int,
    hidden_dim: int,
    *,
    output_bias: Tensor | None = None,
    alpha: float | None = None,
    norm_eps: float = 1e-6,
    dropout_ratio: float = 0.0,
    training: bool = True,
    concat_ux: bool = True,
    **options: Any,
) -> Tensor:
    """It pads to `scaling_seqlen`."""
    alpha = attn_dim**-0.5 if alpha is None else alpha
    projection = input_norm_weight, input_norm_bias, norm_eps, num_heads, attn_dim, hidden_dim, uvqk_weight
    u, attn, _, _ = hstu_preprocess_and_attention(
        x, *projection, uvqk_bias, scaling_seqlen, seq_offsets, alpha, **options
    )
    gate = output_norm_weight, output_norm_bias, norm_eps, dropout_ratio, training, concat_ux
    return x + F.linear(layer_norm_mul_dropout(attn, u, *gate), output_weight.T, output_bias)
