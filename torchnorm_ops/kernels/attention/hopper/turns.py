"""The two warps that make the items add to a tile of dq in turn.

With five products, each block of keys has a term for every tile of queries that sees it. The terms are added
in a *cell* of float32 scratch, from the last block to the first, so the bits repeat. The tickets have the
same order. So an item waits only for earlier ones, and cannot hang however few programs run at once.

A cell's counter holds the number of the current turn, and how many heads have used the cell before. One warp
waits for each turn and another passes it on, because consumers that did either would lose all that five
products gain.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...gluon.ring import (
    allocate_barriers,
    allocate_ring,
    phase_at,
    release,
    slot_at,
    wait_until_empty,
    wait_until_full,
    warp_barrier,
)
from ..tile.mask import rule_type
from ..tile.schedule import index_at
from .order import turn_at
from .queue import ROWS, item_of, role_at, schedule_of
from .slots import allocate_numbers, read_number, write_number

AHEAD = gl.constexpr(4)  # the most turns that a program holds
USE = gl.constexpr(2**24)  # what a counter gains with each head that has used its cell: more than any block
# A turn's note is its cell's number times four, plus these. It is negative when no work is left.
IS_FIRST, IS_LAST = gl.constexpr(1), gl.constexpr(2)


class Turns(NamedTuple):
    """A turn has the count of its streamed tiles."""

    counters_ptr: Any
    ring: Any  # a slot is full once the turn has come, and empty once it is passed on
    added: Any  # for each slot, a barrier for the consumers
    notes: Any
    following: Any  # what the counter becomes


@gluon.jit
def allocate_turns(counters_ptr, SETTING: gl.constexpr):
    return Turns(
        counters_ptr,
        ring=allocate_ring(AHEAD, READERS=1),
        added=allocate_barriers(AHEAD, SETTING.groups),
        notes=allocate_numbers(AHEAD),
        following=allocate_numbers(AHEAD),
    )


@gluon.jit
def take_turn(turns, count):
    """Returns its note."""
    return read_number(turns.notes.index(wait_until_full(turns.ring, count)))


@gluon.jit
def end_turn(turns, count):
    warp_barrier()  # every thread of the group has added
    mbarrier.arrive(turns.added.index(slot_at(turns.ring, count)))


@gluon.jit
def announce(turns, slot, note):
    write_number(turns.notes.index(slot), note)
    warp_barrier()
    mbarrier.arrive(turns.ring.full.index(slot))


@gluon.jit
def await_turns(turns, queue, item, count, SETTING: gl.constexpr):
    """Of one item. Returns the new count."""
    rule = rule_type()(item.length, item.targets, queue.context, queue.window, None)
    schedule = schedule_of(item, rule, item.first, SETTING.block, SETTING, role_at(SETTING, 0))
    uses = item.head // SETTING.heads_in_scratch * USE
    # Each slot has a cell for each group. Both go from a sequence's end to its start.
    first_slot = item.head % SETTING.heads_in_scratch * (queue.tickets // SETTING.heads)
    own_cell = (first_slot + item.slot.to(gl.int32) + 1) * SETTING.groups - 1
    for step in range(gl.where(item.targets >= 0, schedule.steps, 0)):
        first = index_at(step, schedule, ROWS)
        own, following = turn_at(first, item.first, rule, SETTING.block, ROWS)
        cell = own_cell - (first - item.first) // ROWS
        slot = wait_until_empty(turns.ring, count)
        write_number(turns.following.index(slot), uses + gl.where(following == 0, USE, following))
        while gl.atomic_add(turns.counters_ptr + cell, 0, sem="acquire") != uses + own:
            pass
        flags = gl.where(own == 0, IS_FIRST, 0) + gl.where(following == 0, IS_LAST, 0)
        announce(turns, slot, 4 * cell + flags)
        count += 1
    return count


@gluon.jit
def admit(turns, queue, owned, notes, SETTING: gl.constexpr):
    items, count, ticket = 0, 0, 0
    while ticket < queue.tickets:
        ticket = read_number(notes.tickets.index(wait_until_full(owned.ring, items)))
        warp_barrier()
        release(owned.ring, items)
        if ticket < queue.tickets:
            item = item_of(queue, ticket, SETTING, role_at(SETTING, 0))
            count = await_turns(turns, queue, item, count, SETTING)
        items += 1
    announce(turns, wait_until_empty(turns.ring, count), gl.to_tensor(-1))


@gluon.jit
def pass_on(turns):
    count = gl.to_tensor(0)
    note = take_turn(turns, count)
    while note >= 0:
        slot = slot_at(turns.ring, count)
        following = read_number(turns.following.index(slot))
        mbarrier.wait(turns.added.index(slot), phase_at(turns.ring, count))
        gl.atomic_xchg(turns.counters_ptr + note // 4, following, sem="release")
        release(turns.ring, count)
        count += 1
        note = take_turn(turns, count)
