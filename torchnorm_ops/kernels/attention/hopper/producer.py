"""The producer: one warp that takes tickets and fills the rings."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...gluon.ring import wait_until_empty, warp_barrier
from ..tile.mask import rule_type
from ..tile.ranges import step_count, streamed_at
from .queue import ROWS, first_of_group, item_of, ranges_for, role_at, schedule_of, take_ticket
from .ragged import copy_tile
from .slots import read_number, write_number


class Sources(NamedTuple):
    """The inputs' descriptors."""

    q: Any
    k: Any
    v: Any
    dout: Any


class ProducerArguments(NamedTuple):
    queue: Any
    sources: Any
    owned: Any
    stream: Any
    notes: Any


@gluon.jit
def copy_own_tiles(item, sources, owned, slot, SETTING: gl.constexpr, ROLE: gl.constexpr):
    arrived = owned.ring.full.index(slot)
    mbarrier.expect(arrived, 2 * SETTING.block * (SETTING.qk_columns + ROLE.sums_dscores * SETTING.v_columns))
    for group in gl.static_range(gl.constexpr(SETTING.groups)):
        first, place = first_of_group(item, group, slot, SETTING), slot * SETTING.groups + group
        first = gl.where(first < 0, item.length, first)  # a group that lies before the sequence gets zeros
        copy_tile(
            sources.k if ROLE.as_keys else sources.q, item.start, item, first, arrived, owned.qk.index(place)
        )
        if ROLE.sums_dscores:
            copy_tile(
                sources.v if ROLE.as_keys else sources.dout,
                item.start,
                item,
                first,
                arrived,
                owned.v.index(place),
            )


@gluon.jit
def claim_stage(ring, count, COLUMNS: gl.constexpr):
    """Returns the stage, and the barrier that now awaits tiles of this many columns."""
    stage = wait_until_empty(ring, count)
    mbarrier.expect(ring.full.index(stage), 2 * ROWS * COLUMNS)
    return stage, ring.full.index(stage)


@gluon.jit
def copy_pair(item, sources, stream, count, first, SETTING: gl.constexpr, ROLE: gl.constexpr):
    V_COLUMNS: gl.constexpr = SETTING.v_columns if stream.v_ring is None else 0
    start = item.streamed_start
    stage, arrived = claim_stage(stream.ring, count, SETTING.qk_columns + V_COLUMNS)
    copy_tile(sources.q if ROLE.as_keys else sources.k, start, item, first, arrived, stream.qk.index(stage))
    if stream.v_ring is not None:
        stage, arrived = claim_stage(stream.v_ring, count, SETTING.v_columns)
    copy_tile(sources.dout if ROLE.as_keys else sources.v, start, item, first, arrived, stream.v.index(stage))


@gluon.jit
def copy_item(given, ticket, slot, streamed, SETTING: gl.constexpr, ROLE: gl.constexpr):
    """Returns the new count of tiles streamed."""
    queue = given.queue
    item = item_of(queue, ticket, SETTING, ROLE)
    copy_own_tiles(item, given.sources, given.owned, slot, SETTING, ROLE)
    targets = item.targets if SETTING.has_targets else None
    rule = rule_type()(item.length, targets, queue.context, queue.window, queue.full)
    schedule = schedule_of(item, rule, item.first, SETTING.block, SETTING, ROLE)
    ranges = ranges_for(queue, item, 0, SETTING, ROLE) if SETTING.ranges else None
    for step in range(gl.where(item.targets >= 0, step_count(schedule, ranges), 0)):
        first = streamed_at(step, schedule, ranges, ROWS)
        copy_pair(item, given.sources, given.stream, streamed, first, SETTING, ROLE)
        streamed += 1
    return streamed


@gluon.jit
def next_note(given, turn, SETTING: gl.constexpr):
    """A new ticket, unless the item that last had this turn's slot needs a second attempt."""
    overflows, note = 0, 0
    if SETTING.retries and turn >= SETTING.slots:
        slot = wait_until_empty(given.owned.ring, turn)
        note = ~read_number(given.notes.tickets.index(slot))
        for group in gl.static_range(gl.constexpr(SETTING.groups)):
            overflows |= read_number(given.notes.overflows.index(slot * SETTING.groups + group))
    if overflows == 0:
        note = take_ticket(given.queue, SETTING)
    return note


@gluon.jit
def produce(given, SETTING: gl.constexpr):
    turn, streamed, idle_turns = 0, 0, 0
    while idle_turns < SETTING.last_idle_turn:
        note = next_note(given, turn, SETTING)
        slot = wait_until_empty(given.owned.ring, turn)
        write_number(given.notes.tickets.index(slot), note)
        warp_barrier()  # every lane has written, before one tells the consumers
        ticket = gl.maximum(note, ~note)
        if ticket < given.queue.tickets:
            for role in gl.static_range(len(SETTING.roles)):
                if ticket % len(SETTING.roles) == role:
                    streamed = copy_item(given, ticket, slot, streamed, SETTING, role_at(SETTING, role))
            idle_turns = 0
        else:
            mbarrier.arrive(given.owned.ring.full.index(slot))
            idle_turns += 1
        turn += 1
