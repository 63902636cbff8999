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
from ...meta.jagged import Slice
from ...reference.assertions import require_all
from ..jagged import sliced
from ..mul_dropout import mul_dropout
from ..norm import norm
from . import projection
from .attention import attention
from .layer_forward import gate_arguments
from .layer_steps import norm_and_skip
from .projection import norm_arguments, project
from .steps import AS_OPS
from .uvqk_views import by_head, side_by_side


class _KeysProjection(Projection):
    plain_columns = 0


class Projected(NamedTuple):
    uq: Tensor
    silu_q: Tensor | None
    vk: Tensor
    silu_vk: Tensor | None


def last_of(a: meta.Forward, offsets: Tensor, rows: int) -> dict[str, Any]:
    """The slice that takes the queries from a batch with those offsets."""
    return dict(offsets=offsets, starts=None, out_offsets=a.query_offsets, rows=rows, out_rows=a.query_rows)


def _of_queries(a: meta.Forward, per_token: Tensor) -> Tensor:
    return sliced(Slice(per_token, **last_of(a, a.seq_offsets, a.x.shape[0]))).out


def without_padding(a: meta.Forward, per_query: Tensor) -> Tensor:
    return sliced(Slice(per_query, **last_of(a, a.query_offsets, a.query_rows))).out


def halves(a: meta.Forward, pair: Tensor) -> tuple[Tensor, ...]:
    """u and q, or v and k."""
    return pair.split_with_sizes([a.num_heads * a.hidden_dim, a.num_heads * a.attn_dim], -1)


def _in_pairs(a: meta.Forward, uvqk: Tensor | None) -> tuple[Any, Any]:
    """The columns [u | q] and [v | k] of the weight or the bias."""
    if uvqk is None:
        return None, None
    u, v, q, k = uvqk.split_with_sizes([a.num_heads * a.hidden_dim] * 2 + [a.num_heads * a.attn_dim] * 2, -1)
    return torch.cat([u, q], -1), torch.cat([v, k], -1)


def projections(a: meta.Forward) -> tuple[Projection, Projection]:
    """That of the queries, and that of the keys."""
    (uq_weight, vk_weight), (uq_bias, vk_bias) = _in_pairs(a, a.uvqk_weight), _in_pairs(a, a.uvqk_bias)
    sizes = a.norm_eps, a.num_heads, a.attn_dim, a.hidden_dim, a.silu_qkv
    return (
        Projection(_of_queries(a, a.x), a.norm_weight, a.norm_bias, uq_weight, uq_bias, *sizes),
        _KeysProjection(a.x, a.norm_weight, a.norm_bias, vk_weight, vk_bias, *sizes),
    )


def attention_arguments(a: meta.Forward, found: Projected, kind: Any, **more: Any) -> Any:
    q = halves(a, found.uq)[1] if found.silu_q is None else found.silu_q
    v, k = halves(a, found.vk if found.silu_vk is None else found.silu_vk)
    arguments = projection.passing_on(
        a, kind, *[by_head(a, t) for t in (q, k, v)], cached=True, query_offsets=a.query_offsets, **more
    )
    if a.key_ranges is not None:
        ranges = _of_queries(a, a.key_ranges.flatten(1))
        arguments.key_ranges = ranges.view(a.query_rows, a.key_ranges.shape[1], 2)
    if a.query_times is not None:
        arguments.query_times = _of_queries(a, a.query_times[:, None])[:, 0]
    return arguments


def forward(a: meta.Forward) -> meta.Results:
    meta.check(a)
    # It may have been left at its default. Inductor would drop the kernels of no rows, and their checks.
    if internals.surely(a.query_rows == 0):
        end = a.query_offsets[-1]
        require_all(end == 0, "query_offsets must end within query_rows, which is 0", end)
    queries, keys = projections(a)
    normed_queries, _, skip = norm_and_skip(norm_arguments(queries, NormAndSkip, skip_bias=a.output_bias))
    normed_x, stats = norm(norm_arguments(keys))
    found = Projected(*project(queries, normed_queries), *project(keys, normed_x))
    (attn,) = attention(attention_arguments(a, found, attention_meta.Forward))
    attn = side_by_side(attn, internals.unsafe_view)
    y, gate_stats = mul_dropout(gate_arguments(a, attn, u=halves(a, found.uq)[0]))
    out = without_padding(a, AS_OPS.add_matmul(skip, y, a.output_weight))
    return meta.Results(
        out, **found._asdict(), normed_x=normed_x, stats=stats, attn=attn, y=y, gate_stats=gate_stats
    )
