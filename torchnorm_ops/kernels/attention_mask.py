"""The attention mask of docs/hstu.md: for elements, for pairs of tiles, and as the tiles worth visiting.

A sequence's `rule` is (length, targets, context, window, full). All but the length may be None, for off.
A query at an index past the length is a context token that `attention_plan` has moved there.
"""

import triton
import triton.language as tl

from ..meta.attention import Forward


def mask_sizes(a: Forward) -> list[int | None]:
    """A rule's context, window and full, capped so that sums with an index fit 32 bits."""
    full = a.min_full_attn_seq_len if a.max_attn_len else 0
    return [min(size, 2**30) or None for size in (a.contextual_seq_len, a.max_attn_len, full)]


@triton.jit
def merged_context(rule):
    """All context tokens share position 0, so later positions lag their indices by this much."""
    return 0 if rule[2] is None else rule[2] - 1


@triton.jit
def target_position(rule):
    """The position that all targets share, one past the history's last."""
    end = rule[0] if rule[1] is None else rule[0] - rule[1]
    return tl.maximum(end - merged_context(rule), 0)


@triton.jit
def position(index, rule):
    if rule[2] is not None:
        index = tl.maximum(index - merged_context(rule), 0)
    if rule[1] is not None:
        index = tl.minimum(index, target_position(rule))
    return index


@triton.jit
def first_from(pos, rule):
    """The first index whose position is at least `pos`."""
    return tl.where(pos > 0, pos + merged_context(rule), 0)


@triton.jit
def end_through(pos, rule):
    """One past the last index whose position is at most `pos`."""
    return tl.where(pos < target_position(rule), pos + merged_context(rule) + 1, rule[0])


@triton.jit
def history_end(rule):
    return tl.minimum(target_position(rule) + merged_context(rule), rule[0])


@triton.jit
def reach(query_pos, rule):
    """How far a query sees, given that there is a window."""
    distance = tl.minimum(rule[3], rule[0])
    if rule[4] is not None:
        distance = tl.where(query_pos >= target_position(rule) - rule[4], rule[0], distance)
    return distance


@triton.jit
def allowed(i, j, rule, CAUSAL: tl.constexpr):
    """Besides itself a query sees one run of keys, so the work for each element is a few comparisons."""
    pos = position(i, rule)
    start, end = 0, first_from(pos, rule)
    if rule[3] is not None:
        start = first_from(pos - reach(pos, rule), rule)
    if not CAUSAL:
        furthest = rule[0] if rule[3] is None else end_through(pos + reach(pos, rule), rule)
        end = tl.where(pos < target_position(rule), furthest, end)
    if rule[2] is not None:
        is_context = (pos == 0) | (i >= rule[0])
        start = tl.where(is_context, 0, start)
        end = tl.where(is_context, tl.maximum(end, first_from(target_position(rule), rule)), end)
    sees = j < end
    if rule[3] is not None:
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
    if rule[3] is not None:
        whole &= tl.maximum(high_i - low_j, high_j - low_i) <= reach(low_i, rule)
    return whole


@triton.jit
def make_walk(head_end, start, end, tail_start, tail_end, STEP: tl.constexpr):
    """A walk in tiles of STEP over three index ranges: from 0, from `start`, from `tail_start`.

    It is (number of steps, and twice: the step at which it jumps, the tiles that it jumps over).
    """
    head = tl.cdiv(head_end, STEP)
    first = tl.maximum(start // STEP, head)
    last = tl.maximum(tl.cdiv(end, STEP), first)
    tail_first = tl.maximum(tail_start // STEP, last)
    tail = tl.maximum(tl.cdiv(tail_end, STEP) - tail_first, 0)
    before_tail = head + last - first
    return before_tail + tail, head, first - head, before_tail, tail_first - last


@triton.jit
def walk_index(step, walk, STEP: tl.constexpr):
    """The first index of the tile that a walk visits at this step."""
    return (step + tl.where(step >= walk[1], walk[2], 0) + tl.where(step >= walk[3], walk[4], 0)) * STEP


@triton.jit
def walk_keys(first, moved, rule, BLOCK: tl.constexpr, STEP: tl.constexpr, CAUSAL: tl.constexpr):
    """Visits every key that one of BLOCK queries from `first` may see."""
    after = tl.minimum(first + BLOCK, rule[0])
    low, high = position(first, rule), position(after - 1, rule)
    start, end = 0, after if CAUSAL else rule[0]
    if rule[3] is not None:
        start = first_from(low - reach(high, rule), rule)
        if not CAUSAL:
            end = end_through(high + reach(high, rule), rule)
    if rule[2] is not None:
        has_context = tl.where(moved > 0, first + BLOCK > rule[0], low == 0)
        start = tl.where(has_context, 0, start)
        end = tl.where(has_context, tl.maximum(end, history_end(rule)), end)
    if rule[1] is not None:  # of the targets, a target sees only itself
        end = tl.where((first >= history_end(rule)) | CAUSAL, tl.minimum(end, history_end(rule)), end)
    return make_walk(0, start, end, first, after, STEP)


@triton.jit
def walk_queries(first, rule, BLOCK: tl.constexpr, STEP: tl.constexpr, CAUSAL: tl.constexpr):
    """Visits every query that may see one of BLOCK keys from `first`."""
    after = tl.minimum(first + BLOCK, rule[0])
    head_end, start, end, tail_start, tail_end = 0, first if CAUSAL else 0, rule[0], 0, 0
    if rule[2] is not None:
        head_end = tl.where(first < history_end(rule), tl.minimum(rule[2], rule[0]), 0)
    if rule[3] is not None:
        window = tl.minimum(rule[3], rule[0])
        end = end_through(position(after - 1, rule) + window, rule)
        if not CAUSAL:
            start = first_from(position(first, rule) - window, rule)
        if rule[4] is not None:
            tail_start, tail_end = first_from(target_position(rule) - rule[4], rule), rule[0]
            if not CAUSAL:
                start = tl.minimum(start, tail_start)
    if rule[1] is not None:
        only_targets = first >= history_end(rule)
        end = tl.where(only_targets, history_end(rule), end)
        tail_start, tail_end = (
            tl.where(only_targets, first, tail_start),
            tl.where(only_targets, after, tail_end),
        )
    return make_walk(head_end, start, end, tail_start, tail_end, STEP)
