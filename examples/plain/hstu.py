"""HSTU's attention and layer, on padded batches."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .jagged import count_up_to, locate, slice_2D_jagged
from .rows import layer_norm, layer_norm_mul_dropout

MASK_AND_BIAS = (
    "causal",
    "key_ranges",
    "position_bias",
    "time_bias",
    "time_boundaries",
    "query_times",
    "key_times",
)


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
    index, lengths = torch.arange(max_seq_len, device=q.device), seq_offsets.diff()
    torch._assert_async((lengths <= max_seq_len).all(), "a sequence is longer than the padded length")
    rows = torch.where(index < lengths[:, None], seq_offsets[:-1, None] + index, len(q))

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
        scores = scores + look_up(time_bias, count_up_to(time_boundaries, gaps.abs()))
    weights = F.silu(scores)
    if causal:
        weights = weights * (index[:, None] >= index)
    if key_ranges is not None:
        start, end = padded(key_ranges).split(1, -1)
        weights = weights * ((start <= index) & (index < end)).any(1, keepdim=True)
    out = (weights / max_seq_len @ padded(v)).transpose(1, 2).flatten(0, 1)
    sequence, position, real = locate(seq_offsets, len(q))
    place = sequence * max_seq_len + position
    return out.index_select(0, place * real) * real[:, None, None]


def _refuse(options: dict[str, Any]) -> None:
    """An option that is not written out here must be off, unless it changes no value."""
    for name, value in options.items():
        if not name.startswith(("recompute_", "sort_by_length")) and (isinstance(value, Tensor) or value):
            raise NotImplementedError(f"the plain ops have no {name}")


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
    mask_and_bias = {name: options.pop(name) for name in MASK_AND_BIAS if name in options}
    _refuse(options)
    uvqk = F.linear(layer_norm(x, norm_weight, norm_bias, norm_eps), uvqk_weight.T, uvqk_bias)
    u, *vqk = uvqk.split([num_heads * size for size in (hidden_dim, hidden_dim, attn_dim, attn_dim)], 1)
    v, q, k = [(F.silu(t) if silu_qkv else t).unflatten(1, (num_heads, -1)) for t in vqk]
    attn = hstu_mha(max_seq_len, attn_alpha, q, k, v, seq_offsets, **mask_and_bias)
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
    **options: Any,
) -> Tensor:
    _refuse(options)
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
    query_offsets: Tensor | None = None,
    query_rows: int = 0,
    **options: Any,
) -> Tensor:
    """It pads to `scaling_seqlen`, and computes every row."""
    alpha = attn_dim**-0.5 if alpha is None else alpha
    projection = input_norm_weight, input_norm_bias, norm_eps, num_heads, attn_dim, hidden_dim, uvqk_weight
    u, attn, _, _ = hstu_preprocess_and_attention(
        x, *projection, uvqk_bias, scaling_seqlen, seq_offsets, alpha, **options
    )
    gate = output_norm_weight, output_norm_bias, norm_eps, dropout_ratio, training, concat_ux
    out = x + F.linear(layer_norm_mul_dropout(attn, u, *gate), output_weight.T, output_bias)
    if query_offsets is None:
        return out
    return slice_2D_jagged(out, seq_offsets, (seq_offsets - query_offsets).diff(), query_offsets, query_rows)
