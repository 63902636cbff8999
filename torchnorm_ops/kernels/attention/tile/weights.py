"""From scores to attention weights.

With h = (alpha·q·k + bias) / 2 and t = tanh(h), silu is h + h·t, and twice its derivative is
1 + t + h·(1 − t²).
"""

import triton
import triton.language as tl

from .mask import all_allowed, allowed
from .ranges import all_in_range, in_range


@triton.jit
def tanh(h, APPROXIMATE: tl.constexpr):
    if APPROXIMATE:
        t = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [h], tl.float32, True, 1)
    else:
        t = 2 * tl.sigmoid(2 * h) - 1
    return t


@triton.jit
def silu_and_derivative(h, APPROXIMATE: tl.constexpr):
    """The derivative is centered: twice silu's, less 1."""
    t = tanh(h, APPROXIMATE)
    return h + h * t, t + h * (1 - t * t)


@triton.jit
def masked(
    values,
    other,
    first_i,
    first_j,
    cells,
    rule,
    ranges,
    step,
    TRANSPOSED: tl.constexpr,
    CAUSAL: tl.constexpr,
    RANGES: tl.constexpr,
):
    """A tile's values, with `other` for the pairs that the rule or the ranges leave out.

    `cells` is each value's row and column in the tile. The ranges may be None.
    """
    QUERIES: tl.constexpr = values.shape[1 if TRANSPOSED else 0]
    KEYS: tl.constexpr = values.shape[0 if TRANSPOSED else 1]
    # Otherwise the rule allows every pair. Those outside the sequence meet zeros, and need no mask.
    RULED: tl.constexpr = (
        CAUSAL or rule.targets is not None or rule.window is not None or rule.context is not None
    )
    if RULED or RANGES:
        whole = all_allowed(first_i, first_j, rule, QUERIES, KEYS, CAUSAL) if RULED else True
        if RANGES:
            whole &= all_in_range(step, ranges)
        if not whole:
            i, j = first_i + cells[1 if TRANSPOSED else 0], first_j + cells[0 if TRANSPOSED else 1]
            sees = allowed(i, j, rule, CAUSAL) if RULED else True
            if RANGES:
                sees &= in_range(i, j, rule.length, ranges, RANGES)
            values = tl.where(sees, values, other)
    return values


@triton.jit
def masked_silu(
    scores,
    half_alpha,
    half_bias,
    first_i,
    first_j,
    cells,
    rule,
    ranges,
    step,
    TRANSPOSED: tl.constexpr,
    CAUSAL: tl.constexpr,
    RANGES: tl.constexpr,
    APPROXIMATE: tl.constexpr,
):
    """The attention weights of a tile of scores, and their centered derivative. The bias may be None."""
    h = scores * half_alpha if half_bias is None else scores * half_alpha + half_bias
    # At -32, t is exactly -1, which zeroes both the weight and its derivative.
    h = masked(h, -32.0, first_i, first_j, cells, rule, ranges, step, TRANSPOSED, CAUSAL, RANGES)
    return silu_and_derivative(h, APPROXIMATE)


@triton.jit
def output_scale(max_seq_len, scaling_seqlen):
    """A batch without tokens may have a divisor of 0, and its padding must still get zeros."""
    divisor = tl.where(scaling_seqlen > 0, scaling_seqlen, tl.maximum(max_seq_len, 1))
    return 1.0 / tl.cast(divisor, tl.float32)
