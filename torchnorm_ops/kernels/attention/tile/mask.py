"""The attention mask of docs/hstu.md, for elements and for pairs of tiles.

A query at an index past the length is a context token that `plan` has rotated there.
"""

import triton
import triton.language as tl

from ....meta.hstu.attention import Forward


def rule_sizes(a: Forward) -> dict[str, int | None]:
    """A rule's context, window and full, capped so that sums with an index fit 32 bits."""
    full = a.min_full_attn_seq_len if a.max_attn_len else 0
    sizes = dict(context=a.contextual_seq_len, window=a.max_attn_len, full=full)
    return {name: min(size, 2**30) or None for name, size in sizes.items()}


@triton.constexpr_function
def rule_type():
    """What decides one sequence's mask. All but the length may be None, for off."""
    from collections import namedtuple

    return namedtuple("Rule", "length targets context window full")


@triton.jit
def merged_context(rule):
    """All context tokens share position 0, so later positions lag their indices by this much."""
    return 0 if rule.context is None else rule.context - 1


@triton.jit
def target_position(rule):
    """The position that all targets share, one past the history's last."""
    end = rule.length if rule.targets is None else rule.length - rule.targets
    return tl.maximum(end - merged_context(rule), 0)


@triton.jit
def position(index, rule):
    if rule.context is not None:
        index = tl.maximum(index - merged_context(rule), 0)
    if rule.targets is not None:
        index = tl.minimum(index, target_position(rule))
    return index


@triton.jit
def first_from(pos, rule):
    """The first index whose position is at least `pos`."""
    return tl.where(pos > 0, pos + merged_context(rule), 0)


@triton.jit
def end_through(pos, rule):
    """One past the last index whose position is at most `pos`."""
    return tl.where(pos < target_position(rule), pos + merged_context(rule) + 1, rule.length)


@triton.jit
def history_end(rule):
    return tl.minimum(target_position(rule) + merged_context(rule), rule.length)


@triton.jit
def reach(query_pos, rule):
    """How far a query sees, given that there is a window."""
    distance = tl.minimum(rule.window, rule.length)
    if rule.full is not None:
        distance = tl.where(query_pos >= target_position(rule) - rule.full, rule.length, distance)
    return distance


@triton.jit
def run_of_keys(i, rule, CAUSAL: tl.constexpr):
    """The start and the end of those that a query sees besides itself."""
    pos = position(i, rule)
    start, end = 0, first_from(pos, rule)
    if rule.window is not None:
        start = first_from(pos - reach(pos, rule), rule)
    if not CAUSAL:
        furthest = rule.length if rule.window is None else end_through(pos + reach(pos, rule), rule)
        end = tl.where(pos < target_position(rule), furthest, end)
    if rule.context is not None:
        is_context = (pos == 0) | (i >= rule.length)
        start = tl.where(is_context, 0, start)
        end = tl.where(is_context, tl.maximum(end, first_from(target_position(rule), rule)), end)
    return start, end


@triton.jit
def allowed(i, j, rule, CAUSAL: tl.constexpr):
    """Takes only a few comparisons for each element."""
    if CAUSAL and rule.targets is None and rule.context is None and rule.window is None:
        return j <= i
    start, end = run_of_keys(i, rule, CAUSAL)
    sees = j < end
    if rule.window is not None:
        sees &= j >= start
    return sees | (i == j)


@triton.jit
def all_allowed(first_i, first_j, rule, QUERIES: tl.constexpr, KEYS: tl.constexpr, CAUSAL: tl.constexpr):
    """True only if this pair of tiles needs no mask."""
    low_i, high_i = position(first_i, rule), position(first_i + QUERIES - 1, rule)
    low_j, high_j = position(first_j, rule), position(first_j + KEYS - 1, rule)
    whole = high_j < low_i
    if not CAUSAL:
        whole |= high_i < low_j
    if rule.window is not None:
        whole &= tl.maximum(high_i - low_j, high_j - low_i) <= reach(low_i, rule)
    return whole
