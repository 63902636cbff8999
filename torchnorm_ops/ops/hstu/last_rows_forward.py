"""An HSTU layer that gives only each sequence's last rows.

Every row of x is projected to [v | k]. The last rows are also copied out, normalized again and projected to
[u | q], and only they go on through attention and the output stage.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import internals
from ...meta.hstu import attention as attention_meta
from ...meta.hstu import last_rows as meta
from ...meta.hstu.layer_input import Projection
from ...meta.hstu.layer_steps import NormAndSkip
from ...reference.indexing import count_up_to, rows_or_fill
from ..mul_dropout import mul_dropout
from ..norm import norm
from . import projection
from .attention import attention
from .layer_forward import gate_arguments
from .layer_steps import norm_and_skip
from .projection import norm_arguments
from .steps import AS_OPS
from .uvqk_views import by_head, side_by_side


class _KeysProjection(Projection):
    plain_columns = 0


class Projected(NamedTuple):
    uq: Tensor
    silu_q: Tensor | None
    vk: Tensor
    silu_vk: Tensor | None


def _source_rows(a: meta.Forward) -> Tensor:
    """Attention checks the offsets, so bad ones only have to stay within x here."""
    tokens, batch = a.x.shape[0], a.seq_offsets.shape[0] - 1
    row = torch.arange(a.query_rows, device=a.x.device)
    end = count_up_to(a.query_offsets, row)  # the entry of the offsets that ends the row's sequence
    source = row + (a.seq_offsets - a.query_offsets)[end.clamp(max=batch)]
    return source.masked_fill(end > batch, tokens).clamp(0, tokens)


def halves(a: meta.Forward, pair: Tensor) -> tuple[Tensor, ...]:
    """u and q, or v and k."""
    return pair.split_with_sizes([a.num_heads * a.hidden_dim, a.num_heads * a.attn_dim], -1)


def _in_pairs(a: meta.Forward, uvqk: Tensor | None) -> tuple[Any, Any]:
    """The columns [u | q] and [v | k] of the weight or the bias."""
    if uvqk is None:
        return None, None
    u, v, q, k = uvqk.split_with_sizes([a.num_heads * a.hidden_dim] * 2 + [a.num_heads * a.attn_dim] * 2, -1)
    return torch.cat([u, q], -1), torch.cat([v, k], -1)


def projections(a: meta.Forward, rows: Tensor) -> tuple[Projection, Projection]:
    """That of the queries, and that of the keys."""
    (uq_weight, vk_weight), (uq_bias, vk_bias) = _in_pairs(a, a.uvqk_weight), _in_pairs(a, a.uvqk_bias)
    sizes = a.norm_eps, a.num_heads, a.attn_dim, a.hidden_dim, a.silu_qkv
    return (
        Projection(rows_or_fill(a.x, rows, 0), a.norm_weight, a.norm_bias, uq_weight, uq_bias, *sizes),
        _KeysProjection(a.x, a.norm_weight, a.norm_bias, vk_weight, vk_bias, *sizes),
    )


def project(side: Projection, normed: Tensor) -> tuple[Tensor, Tensor | None]:
    """The projection, and with `silu_qkv` the silu of what attention takes from it."""
    pair, activated = projection.project_for_attention(side, normed)
    if side.silu_qkv:
        activated = projection.activated(side, pair[:, side.plain_columns :], activated)
    return pair, activated


def attention_arguments(a: meta.Forward, rows: Tensor, found: Projected, kind: Any, **more: Any) -> Any:
    q = halves(a, found.uq)[1] if found.silu_q is None else found.silu_q
    v, k = halves(a, found.vk if found.silu_vk is None else found.silu_vk)
    arguments = projection.passing_on(
        a, kind, *[by_head(a, t) for t in (q, k, v)], cached=True, query_offsets=a.query_offsets, **more
    )
    if a.key_ranges is not None:
        ranges = rows_or_fill(a.key_ranges.flatten(1), rows, 0)
        arguments.key_ranges = ranges.view(a.query_rows, a.key_ranges.shape[1], 2)
    if a.query_times is not None:
        arguments.query_times = rows_or_fill(a.query_times[:, None], rows, 0)[:, 0]
    return arguments


def without_padding(a: meta.Forward, rows: Tensor, values: Tensor) -> Tensor:
    return torch.where((rows < a.x.shape[0])[:, None], values, 0)


def forward(a: meta.Forward) -> meta.Results:
    meta.check(a)
    rows = _source_rows(a)
    queries, keys = projections(a, rows)
    normed_queries, _, skip = norm_and_skip(norm_arguments(queries, NormAndSkip, skip_bias=a.output_bias))
    normed_x, stats = norm(norm_arguments(keys))
    found = Projected(*project(queries, normed_queries), *project(keys, normed_x))
    (attn,) = attention(attention_arguments(a, rows, found, attention_meta.Forward))
    attn = side_by_side(attn, internals.unsafe_view)
    y, gate_stats = mul_dropout(gate_arguments(a, attn, u=halves(a, found.uq)[0]))
    out = without_padding(a, rows, AS_OPS.add_matmul(skip, y, a.output_weight))
    return meta.Results(
        out, rows, **found._asdict(), normed_x=normed_x, stats=stats, attn=attn, y=y, gate_stats=gate_stats
    )
