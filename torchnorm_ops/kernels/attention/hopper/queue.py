"""The work queue. A ticket stands for an item: one role of one head of one of the plan's tiles."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..tile.ranges import ranges_of
from ..tile.schedule import schedule_for, with_head_last
from ..work.plan import (
    FIELDS,
    FIRST_KEY,
    FIRST_QUERY,
    LENGTH,
    QUERY_START,
    ROTATION,
    START,
    TARGETS,
    mirrored,
)
from . import setting

ROWS = gl.constexpr(setting.ROWS)


class Queue(NamedTuple):
    plan_ptr: Any
    taken_ptr: Any
    tickets: Any  # how many there are
    context: Any  # these three as in the mask's rule
    window: Any
    full: Any
    ranges_ptr: Any  # these three are None without key ranges
    query_visits_ptr: Any
    key_visits_ptr: Any


class Item(NamedTuple):
    slot: Any  # of the plan
    start: Any  # the row of index 0 in the tensors of its own tiles
    streamed_start: Any  # and in the streamed ones
    head: Any
    first: Any
    first_query: Any  # the sequence's, where its keys must know
    rotation: Any
    length: Any
    targets: Any  # -1 for the padding


@gluon.constexpr_function
def role_at(compiled_in, index):
    return compiled_in.roles[index]


@gluon.jit
def slot_and_head(queue, ticket, SETTING: gl.constexpr):
    tile = ticket.to(gl.uint32) // len(SETTING.roles)
    if SETTING.adds_to_dq:  # a head at a time, whose cells then stay in the L2 cache
        slots = queue.tickets.to(gl.uint32) // SETTING.heads
        slot, head = tile % slots, tile // slots
    else:
        slot, head = tile // SETTING.heads, tile % SETTING.heads
    return slot.to(gl.int64), head.to(gl.int32)


@gluon.jit
def take_ticket(queue, SETTING: gl.constexpr):
    """The next that is not for an empty slot of the plan. Any past the last means that no work is left."""
    ticket, length = 0, 0
    while length == 0:
        ticket = gl.atomic_add(queue.taken_ptr, 1, sem="relaxed")
        entry = queue.plan_ptr + slot_and_head(queue, ticket, SETTING)[0] * FIELDS
        length = gl.load(entry + LENGTH, ticket < queue.tickets, other=1).to(gl.int32)
    return ticket


@gluon.jit
def item_of(queue, ticket, SETTING: gl.constexpr, ROLE: gl.constexpr):
    slot, head = slot_and_head(queue, ticket, SETTING)
    entry = queue.plan_ptr + slot * FIELDS
    length = gl.load(entry + LENGTH).to(gl.int32)
    if ROLE.adds_to_dq:
        first = gl.load(entry + FIRST_KEY).to(gl.int32)
    elif ROLE.as_keys:
        # The most work goes first: a sequence's last tile as queries, but its first as keys.
        first = mirrored(gl.load(entry + FIRST_KEY).to(gl.int32), length, SETTING.block)
    else:
        first = gl.load(entry + FIRST_QUERY).to(gl.int32)
    key_start = gl.load(entry + START).to(gl.int32)
    query_start = gl.load(entry + QUERY_START).to(gl.int32) if SETTING.last_rows else key_start
    return Item(
        slot=slot,
        start=key_start if ROLE.as_keys else query_start,
        streamed_start=query_start if ROLE.as_keys else key_start,
        head=head,
        first=first,
        first_query=gl.load(entry + FIRST_QUERY).to(gl.int32) if ROLE.as_keys and SETTING.last_rows else 0,
        rotation=0 if ROLE.as_keys or queue.context is None else gl.load(entry + ROTATION).to(gl.int32),
        length=length,
        targets=gl.load(entry + TARGETS).to(gl.int32),
    )


@gluon.jit
def first_of_group(item, group, slot, SETTING: gl.constexpr):
    """Every other item is dealt in reverse, so that no group always has the rows with the most work."""
    return item.first + ROWS * gl.where(slot == 0, group, SETTING.groups - 1 - group)


@gluon.jit
def ranges_for(queue, item, group, SETTING: gl.constexpr, ROLE: gl.constexpr):
    visits_ptr = queue.key_visits_ptr if ROLE.as_keys else queue.query_visits_ptr
    query_start = item.streamed_start if ROLE.as_keys else item.start
    return ranges_of(queue.ranges_ptr, visits_ptr, query_start, item.slot, 1 << group, SETTING.ranges)


@gluon.jit
def schedule_of(item, rule, first, BLOCK: gl.constexpr, SETTING: gl.constexpr, ROLE: gl.constexpr):
    first_query = item.first_query if SETTING.last_rows else None
    schedule = schedule_for(
        first, item.rotation, first_query, rule, BLOCK, ROWS, SETTING.causal, ROLE.as_keys
    )
    if ROLE.adds_to_dq and rule.context is not None:
        schedule = with_head_last(schedule)  # or every block would start by waiting for the same turn
    return schedule
