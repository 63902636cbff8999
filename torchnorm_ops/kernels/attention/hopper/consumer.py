"""A consumer: a group of four warps that computes 64 rows of each item."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ...gluon.ring import release, slot_at, wait_until_full
from ..tile.mask import rule_type
from ..tile.overflow import SHRINK, overflowed
from ..tile.ranges import HIGH, LOW, step_count
from ..tile.schedule import index_at, steps_before
from .dq import sum_with_dq
from .queue import ROWS, first_of_group, item_of, ranges_for, role_at, schedule_of
from .rows import in_vectors, load_rotated, store_result
from .slots import read_number, write_number
from .stream import pass_over
from .sums import Feed, Place, Silu, Sums, add_context, add_run, own_tile, zeros


class ConsumerArguments(NamedTuple):
    queue: Any
    tensors: Any
    owned: Any
    stream: Any
    notes: Any
    half_alpha: Any
    scale: Any
    turns: Any  # these two are None with seven products
    cells_ptr: Any


@gluon.jit
def sum_over_stream(given, item, place, streamed, shrink, SETTING: gl.constexpr, ROLE: gl.constexpr):
    """Returns the sums, and the new count of tiles streamed.

    The stream follows the whole item's schedule. This group adds the run of it that its own rows need.
    """
    first, targets = place.first, item.targets if SETTING.has_targets else None
    rule = rule_type()(item.length, targets, given.queue.context, given.queue.window, given.queue.full)
    schedule = schedule_of(item, rule, item.first, SETTING.block, SETTING, ROLE)
    mine = schedule_of(item, rule, first, ROWS, SETTING, ROLE)
    group = (first - item.first) // ROWS
    ranges = ranges_for(given.queue, item, group, SETTING, ROLE) if SETTING.ranges else None
    feed, silu = Feed(given.stream, streamed, schedule, ranges), Silu(rule, given.half_alpha, shrink)
    steps = gl.where(item.targets >= 0, step_count(schedule, ranges), 0)
    has_rows = (first + ROWS > item.rotation) & (first < item.length + item.rotation)
    if ranges is not None:
        high = gl.load(ranges.visits + HIGH + group)
    else:
        high = steps_before(index_at(mine.steps - 1, mine, ROWS) + ROWS, schedule, ROWS)
    high = gl.where(has_rows, gl.minimum(high, steps), 0)

    sums, done = Sums(zeros(SETTING.qk_columns), zeros(SETTING.v_columns)), 0
    seen_by_context = (first > 0) & (mine.middle_step > 0) & (high > 0)
    if ROLE.as_keys and SETTING.has_few_context_tokens and seen_by_context:
        sums = add_context(sums, place, feed, silu, SETTING, ROLE)
        done = 1
    if ranges is not None:
        low = gl.load(ranges.visits + LOW + group)
    else:
        low = steps_before(index_at(done, mine, ROWS), schedule, ROWS)
    low = gl.minimum(low, high)
    pass_over(given.stream, streamed + done, streamed + low)
    sums = add_run(sums, place, feed, low, high, silu, SETTING, ROLE)
    pass_over(given.stream, streamed + high, streamed + steps)
    return sums, streamed + steps


@gluon.jit
def serve(given, note, group, turn, streamed, SETTING: gl.constexpr, ROLE: gl.constexpr):
    """Computes and stores this group's rows of an item. Returns the new count of tiles streamed."""
    tensors, slot = given.tensors, slot_at(given.owned.ring, turn)
    item = item_of(given.queue, gl.maximum(note, ~note), SETTING, ROLE)
    first = first_of_group(item, group, slot, SETTING)
    place = Place(given.owned, slot * SETTING.groups + group, first)
    own = own_tile(place, 0)
    has_rotated_rows = gl.maximum(first, item.length) < gl.minimum(first + ROWS, item.length + item.rotation)
    if given.queue.context is not None and not ROLE.as_keys and has_rotated_rows:
        load_rotated(own, tensors, item, ROLE)

    is_retry = (note < 0) & SETTING.retries
    shrink, scale = gl.where(is_retry, SHRINK, 1.0), given.scale * gl.where(is_retry, 1 / SHRINK, 1.0)
    if ROLE.adds_to_dq:
        sums, streamed = sum_with_dq(given, item, place, streamed, group, SETTING, ROLE)
    else:
        sums, streamed = sum_over_stream(given, item, place, streamed, shrink, SETTING, ROLE)
    if SETTING.retries:
        overflows = ~is_retry & (overflowed(sums.graded) | overflowed(sums.weighted))
        write_number(given.notes.overflows.index(place.number), overflows.to(gl.int32))

    if ROLE.sums_dscores:
        graded = in_vectors(sums.graded * (given.half_alpha * scale), own.qk, tensors.projection)
    if ROLE.sums_weights:
        weighted = in_vectors(sums.weighted * scale, own.v, tensors.projection)
    fence_async_shared()  # ahead of the stores, or it would wait for them
    release(given.owned.ring, turn)
    if ROLE.sums_dscores:
        tensor = tensors.dk if ROLE.as_keys else tensors.dq
        store_result(
            graded, tensor, tensors.projection, item, first, is_retry, "k" if ROLE.as_keys else "q", SETTING
        )
    if ROLE.sums_weights:
        tensor = tensors.dv if ROLE.as_keys else tensors.out
        store_result(weighted, tensor, tensors.projection, item, first, is_retry, "v", SETTING)
    return streamed


@gluon.jit
def consume(group, given, SETTING: gl.constexpr):
    turn, streamed, idle_turns = 0, 0, 0
    while idle_turns < SETTING.last_idle_turn:
        slot = wait_until_full(given.owned.ring, turn)
        note = read_number(given.notes.tickets.index(slot))
        ticket = gl.maximum(note, ~note)
        if ticket < given.queue.tickets:
            for role in gl.static_range(len(SETTING.roles)):
                if ticket % len(SETTING.roles) == role:
                    streamed = serve(given, note, group, turn, streamed, SETTING, role_at(SETTING, role))
            idle_turns = 0
        else:
            if SETTING.retries:
                write_number(given.notes.overflows.index(slot * SETTING.groups + group), 0)
                release(given.owned.ring, turn)
            idle_turns += 1
        turn += 1
