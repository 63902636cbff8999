"""Which tiles a program streams past its own: only those that the mask can connect to it."""

import triton
import triton.language as tl

from .mask import end_through, first_from, history_end, position, reach, target_position


@triton.constexpr_function
def schedule_type():
    """A head, a middle and a tail of tiles. The last two begin at a step, after skipping some tiles.

    Tiles are counted from the index `origin`, which is the first that the streamed tensors have a row for.
    """
    from collections import namedtuple

    return namedtuple("Schedule", "steps middle_step middle_skip tail_step tail_skip origin")


@triton.jit
def make_schedule(head_end, start, end, tail_start, tail_end, origin, STEP: tl.constexpr):
    """Covers three index ranges in tiles of STEP: from 0, from `start` and from `tail_start`.

    With an origin, it leaves out whatever lies before that.
    """
    if origin is not None:
        head_end, start, end = tl.maximum(head_end - origin, 0), start - origin, end - origin
        tail_start, tail_end = tail_start - origin, tail_end - origin
    head = tl.cdiv(head_end, STEP)
    first = tl.maximum(start // STEP, head)
    last = tl.maximum(tl.cdiv(end, STEP), first)
    tail_first = tl.maximum(tail_start // STEP, last)
    tail = tl.maximum(tl.cdiv(tail_end, STEP) - tail_first, 0)
    before_tail = head + last - first
    return schedule_type()(
        steps=before_tail + tail,
        middle_step=head,
        middle_skip=first - head,
        tail_step=before_tail,
        tail_skip=tail_first - last,
        origin=0 if origin is None else origin,
    )


@triton.jit
def index_at(step, schedule, STEP: tl.constexpr):
    """The first index of the tile that a schedule visits at this step."""
    tile = step + tl.where(step >= schedule.middle_step, schedule.middle_skip, 0)
    return schedule.origin + (tile + tl.where(step >= schedule.tail_step, schedule.tail_skip, 0)) * STEP


@triton.jit
def steps_before(index, schedule, STEP: tl.constexpr):
    """How many of a schedule's tiles start before this index, at which a tile could start."""
    tile = (index - schedule.origin) // STEP
    head = tl.minimum(tile, schedule.middle_step)
    through_middle = tl.minimum(tile - schedule.middle_skip, schedule.tail_step)
    through_tail = tl.minimum(tile - schedule.middle_skip - schedule.tail_skip, schedule.steps)
    return tl.maximum(head, tl.maximum(through_middle, through_tail))


@triton.jit
def with_head_last(schedule):
    """The same tiles, for `index_at` alone. Either the middle or the tail must be empty."""
    others = schedule.steps - schedule.middle_step
    first = index_at(schedule.middle_step, schedule, 1)
    return schedule_type()(
        schedule.steps,
        middle_step=0,
        middle_skip=first,
        tail_step=others,
        tail_skip=-first - others,
        origin=0,
    )


@triton.jit
def key_schedule(first, rotation, rule, BLOCK: tl.constexpr, STEP: tl.constexpr, CAUSAL: tl.constexpr):
    """Visits every key that one of BLOCK queries from `first` may see."""
    after = tl.minimum(first + BLOCK, rule.length)
    low, high = position(first, rule), position(after - 1, rule)
    start, end = 0, after if CAUSAL else rule.length
    if rule.window is not None:
        start = first_from(low - reach(high, rule), rule)
        if not CAUSAL:
            end = end_through(high + reach(high, rule), rule)
    if rule.context is not None:
        has_context = tl.where(rotation > 0, first + BLOCK > rule.length, low == 0)
        start = tl.where(has_context, 0, start)
        end = tl.where(has_context, tl.maximum(end, history_end(rule)), end)
    if rule.targets is not None:  # of the targets, a target sees only itself
        end = tl.where((first >= history_end(rule)) | CAUSAL, tl.minimum(end, history_end(rule)), end)
    return make_schedule(0, start, end, first, after, None, STEP)


@triton.jit
def query_schedule(first, first_query, rule, BLOCK: tl.constexpr, STEP: tl.constexpr, CAUSAL: tl.constexpr):
    """Visits every query that may see one of BLOCK keys from `first`.

    `first_query` is the sequence's, or None if all its tokens are queries.
    """
    after = tl.minimum(first + BLOCK, rule.length)
    head_end, start, end, tail_start, tail_end = 0, first if CAUSAL else 0, rule.length, 0, 0
    if rule.context is not None:
        head_end = tl.where(first < history_end(rule), tl.minimum(rule.context, rule.length), 0)
    if rule.window is not None:
        window = tl.minimum(rule.window, rule.length)
        end = end_through(position(after - 1, rule) + window, rule)
        if not CAUSAL:
            start = first_from(position(first, rule) - window, rule)
        if rule.full is not None:
            tail_start, tail_end = first_from(target_position(rule) - rule.full, rule), rule.length
            if not CAUSAL:
                start = tl.minimum(start, tail_start)
    if rule.targets is not None:
        only_targets = first >= history_end(rule)
        end = tl.where(only_targets, history_end(rule), end)
        tail_start = tl.where(only_targets, first, tail_start)
        tail_end = tl.where(only_targets, after, tail_end)
    return make_schedule(head_end, start, end, tail_start, tail_end, first_query, STEP)


@triton.jit
def schedule_for(
    first,
    rotation,
    first_query,
    rule,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    CAUSAL: tl.constexpr,
    AS_KEYS: tl.constexpr,
):
    """Of BLOCK tokens from `first`, as keys or as queries."""
    if AS_KEYS:
        schedule = query_schedule(first, first_query, rule, BLOCK, STEP, CAUSAL)
    else:
        schedule = key_schedule(first, rotation, rule, BLOCK, STEP, CAUSAL)
    return schedule
