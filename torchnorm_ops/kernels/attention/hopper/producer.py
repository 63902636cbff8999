"""The producer: one warp that takes tickets and fills the rings."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..mask import rule_type
from ..schedule import index_at
from .queue import first_of_group, item_of, role_at, schedule_of, take_ticket
from .ragged import copy_tile
from .ring import read_number, wait_until_empty, write_number


class Sources(NamedTuple):
    """The inputs' descriptors, for tiles of one height."""

    q: Any
    k: Any
    v: Any
    dout: Any


class ProducerArguments(NamedTuple):
    queue: Any
    own_sources: Any
    stream_sources: Any
    owned: Any
    stream: Any
    notes: Any


@gluon.jit
def copy_own_tiles(item, sources, owned, slot, SETTING: gl.constexpr, ROLE: gl.constexpr):
    arrived = owned.full.index(slot)
    mbarrier.expect(arrived, 2 * SETTING.block * (SETTING.qk_columns + ROLE.sums_dscores * SETTING.v_columns))
    for group in gl.static_range(gl.constexpr(SETTING.groups)):
        first, place = first_of_group(item, group, slot, SETTING), slot * SETTING.groups + group
        first = gl.where(first < 0, item.length, first)  # a group that lies before the sequence gets zeros
        copy_tile(sources.k if ROLE.as_keys else sources.q, item, first, arrived, owned.qk.index(place))
        if ROLE.sums_dscores:
            copy_tile(sources.v if ROLE.as_keys else sources.dout, item, first, arrived, owned.v.index(place))


@gluon.jit
def copy_item(given, ticket, slot, streamed, SETTING: gl.constexpr, ROLE: gl.constexpr):
    """Returns the new count of tiles streamed."""
    queue, sources, stream = given.queue, given.stream_sources, given.stream
    item = item_of(queue, ticket, SETTING, ROLE)
    copy_own_tiles(item, given.own_sources, given.owned, slot, SETTING, ROLE)
    targets = item.targets if SETTING.has_targets else None
    rule = rule_type()(item.length, targets, queue.context, queue.window, queue.full)
    schedule = schedule_of(item, rule, item.first, SETTING.block, SETTING, ROLE)
    for step in range(gl.where(item.targets >= 0, schedule.steps, 0)):
        stage = wait_until_empty(stream, streamed)
        first, arrived = index_at(step, schedule, SETTING.step), stream.full.index(stage)
        mbarrier.expect(arrived, 2 * SETTING.step * (SETTING.qk_columns + SETTING.v_columns))
        copy_tile(sources.q if ROLE.as_keys else sources.k, item, first, arrived, stream.qk.index(stage))
        copy_tile(sources.dout if ROLE.as_keys else sources.v, item, first, arrived, stream.v.index(stage))
        streamed += 1
    return streamed


@gluon.jit
def next_note(given, turn, SETTING: gl.constexpr):
    """A new ticket, unless the item that last had this turn's slot needs a second attempt."""
    overflows, note = 0, 0
    if SETTING.retries and turn >= SETTING.slots:
        slot = wait_until_empty(given.owned, turn)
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
        slot = wait_until_empty(given.owned, turn)
        write_number(given.notes.tickets.index(slot), note)
        ticket = gl.maximum(note, ~note)
        if ticket < given.queue.tickets:
            for role in gl.static_range(len(SETTING.roles)):
                if ticket % len(SETTING.roles) == role:
                    streamed = copy_item(given, ticket, slot, streamed, SETTING, role_at(SETTING, role))
            idle_turns = 0
        else:
            mbarrier.arrive(given.owned.full.index(slot))
            idle_turns += 1
        turn += 1
