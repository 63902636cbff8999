"""FLOP formulas for the ops whose matrix products `FlopCounterMode` cannot see.

Like PyTorch's own formulas for attention, these count each sequence's whole square, whatever the mask.
"""

import itertools
import operator

from ... import internals
from ...library.flops import counts
from ...meta.hstu import attention as attention_meta
from ...meta.hstu import last_rows as last_rows_meta
from ...meta.hstu import layer as layer_meta
from ...meta.hstu import layer_output, paged
from .attention import attention, attention_backward
from .last_rows import last_rows, last_rows_backward
from .layer import layer
from .layer_gradients import layer_backward
from .layer_input import project_and_attend, project_and_attend_backward
from .layer_output import recomputed_output, recomputed_output_backward
from .paged import paged_attention
from .projection import Backward, Forward


def _pairs(a: attention_meta.Forward | Forward, queries: int) -> int:
    """Query-key pairs in the batch. Where the offsets have no values, a bound from max_seq_len."""
    offsets = a.seq_offsets
    if offsets.is_meta or internals.is_traced(offsets):
        return queries * a.max_seq_len
    lengths = [end - start for start, end in itertools.pairwise(offsets.tolist())]
    if (query_offsets := getattr(a, "query_offsets", None)) is not None:
        return sum(map(operator.mul, query_offsets.diff().tolist(), lengths))
    if isinstance(a, attention_meta.Forward) and a.cached:
        return sum(queries // len(lengths) * length for length in lengths)
    return sum(length * length for length in lengths)


def _attention_flops(pairs: int, heads: int, attn_dim: int, hidden_dim: int, backward: bool) -> int:
    # Backward computes the scores again, then dq and dk; and the gradient of the weights, then dv.
    return 2 * pairs * heads * (3 * attn_dim + 2 * hidden_dim if backward else attn_dim + hidden_dim)


@counts(attention)
@counts(attention_backward)
def _attention(a: attention_meta.Forward) -> int:
    backward = isinstance(a, attention_meta.Backward)
    queries, heads, attn_dim = a.q.shape
    return _attention_flops(_pairs(a, queries), heads, attn_dim, a.v.shape[2], backward)


@counts(paged_attention)
def _paged_attention(a: paged.Attend) -> int:
    """Where the offsets have no values, a bound from the page table."""
    queries, heads, attn_dim = a.q.shape
    if a.seq_offsets.is_meta or internals.is_traced(a.seq_offsets):
        pairs = queries * (a.page_table.shape[1] * a.k_cache.shape[1] + queries)
    else:
        lengths = zip(a.seq_offsets.diff().tolist(), a.cache_lengths.tolist(), strict=True)
        pairs = sum(new * (cached + new) for new, cached in lengths)
    return _attention_flops(pairs, heads, attn_dim, a.v.shape[2], backward=False)


@counts(project_and_attend)
@counts(project_and_attend_backward)
def _layer_input(a: Forward) -> int:
    products, backward = 1, False
    if isinstance(a, Backward):
        products, backward = a.recompute_uvqk + a.needs_norm_backward + a.needs.uvqk_weight, True
    projection = 2 * a.x.shape[0] * a.uvqk_weight.numel()
    return products * projection + _attention_flops(
        _pairs(a, a.x.shape[0]), a.num_heads, a.attn_dim, a.hidden_dim, backward
    )


@counts(recomputed_output)
@counts(recomputed_output_backward)
def _layer_output(a: layer_output.Forward) -> int:
    products = 1 + a.needs.output_weight if isinstance(a, layer_output.Backward) else 1
    return products * 2 * a.attn.shape[0] * a.output_weight.numel()


@counts(layer)
@counts(layer_backward)
def _layer(a: layer_meta.Forward) -> int:
    products = 1 + a.needs.output_weight if isinstance(a, layer_meta.Backward) else 1
    return _layer_input(a) + products * 2 * a.x.shape[0] * a.output_weight.numel()


@counts(last_rows)
@counts(last_rows_backward)
def _last_rows(a: last_rows_meta.Forward) -> int:
    projections, outputs, backward = 1, 1, False
    if isinstance(a, last_rows_meta.Backward):
        projections = a.recompute_uvqk + a.needs_norm_backward + a.needs.uvqk_weight
        outputs, backward = 1 + a.needs.output_weight, True
    return (
        projections * (a.x.shape[0] + a.query_rows) * a.uvqk_weight.numel()  # each takes half its columns
        + outputs * 2 * a.query_rows * a.output_weight.numel()
        + _attention_flops(_pairs(a, a.query_rows), a.num_heads, a.attn_dim, a.hidden_dim, backward)
    )
