"""FLOP formulas for the ops whose matrix products `FlopCounterMode` cannot see.

Like PyTorch's own formulas for attention, these count each sequence's whole square, whatever the mask.
"""

import itertools
from collections.abc import Callable
from typing import Any

from torch.utils.flop_counter import register_flop_formula

from .. import internals
from ..library.private import PrivateOp
from ..meta import attention as attention_meta
from ..meta import layer as layer_meta
from . import attention, layer_input, layer_output


def _counts(op: PrivateOp) -> Callable[[Callable[[Any], int]], Callable[[Any], int]]:
    def register(formula: Callable[[Any], int]) -> Callable[[Any], int]:
        register_flop_formula(op.overload.overloadpacket, get_raw=True)(
            lambda *args, out_val=None: formula(op.arguments(*args))
        )
        return formula

    return register


def _pairs(a: attention_meta.Forward | layer_meta.AttentionForward) -> int:
    """Query-key pairs in the batch. Where the offsets have no values, a bound from max_seq_len."""
    queries, offsets = a.lead.shape[0], a.seq_offsets
    if offsets.is_meta or internals.is_traced(offsets):
        return queries * a.max_seq_len
    lengths = [end - start for start, end in itertools.pairwise(offsets.tolist())]
    if isinstance(a, attention_meta.Forward) and a.cached:
        return sum(queries // len(lengths) * length for length in lengths)
    return sum(length * length for length in lengths)


def _attention_flops(pairs: int, heads: int, attn_dim: int, hidden_dim: int, backward: bool) -> int:
    # Backward computes the scores again, then dq and dk; and the gradient of the weights, then dv.
    return 2 * pairs * heads * (3 * attn_dim + 2 * hidden_dim if backward else attn_dim + hidden_dim)


@_counts(attention.forward)
@_counts(attention.backward)
def _attention(a: attention_meta.Forward) -> int:
    backward = isinstance(a, attention_meta.Backward)
    return _attention_flops(_pairs(a), a.q.shape[1], a.q.shape[2], a.v.shape[2], backward)


@_counts(layer_input.forward)
@_counts(layer_input.backward)
def _layer_input(a: layer_meta.AttentionForward) -> int:
    products, backward = 1, False
    if isinstance(a, layer_meta.AttentionBackward):
        products, backward = a.recompute_uvqk + any(a.needs[:3]) + a.needs[3], True
    projection = 2 * a.x.shape[0] * a.uvqk_weight.numel()
    return products * projection + _attention_flops(
        _pairs(a), a.num_heads, a.attn_dim, a.hidden_dim, backward
    )


@_counts(layer_output.forward)
@_counts(layer_output.backward)
def _layer_output(a: layer_meta.OutputForward) -> int:
    products = 1 + a.needs[4] if isinstance(a, layer_meta.OutputBackward) else 1
    return products * 2 * a.attn.shape[0] * a.output_weight.numel()
