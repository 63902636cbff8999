"""A consumer: a group of four warps that computes 64 rows of each item."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ..mask import rule_type
from ..overflow import SHRINK, overflowed
from ..schedule import index_at, steps_before
from . import setting
from .queue import ROWS, first_of_group, item_of, schedule_of
from .ragged import matrix
from .ring import pass_over, read_number, release, wait_until_full, write_number
from .rows import in_vectors, load_rotated, store_result
from .sums import Run, Sums, Tile, add_run, add_tile, tile_at, zeros

FEW = gl.constexpr(setting.FEW_CONTEXT_TOKENS)


@gluon.jit
def sum_over_stream(
    queue, item, own, stream, streamed, half_alpha, shrink, SETTING: gl.constexpr, ROLE: gl.constexpr
):
    """Returns the sums, and the new count of tiles streamed.

    The stream follows the whole item's schedule. This group adds the run of it that its own rows need.
    """
    targets = item.targets if SETTING.has_targets else None
    rule = rule_type()(item.length, targets, queue.context, queue.window, queue.full)
    schedule = schedule_of(item, rule, item.first, SETTING.block, SETTING, ROLE)
    mine = schedule_of(item, rule, own.first, ROWS, SETTING, ROLE)
    steps = gl.where(item.targets >= 0, schedule.steps, 0)
    has_rows = (own.first + ROWS > item.rotation) & (own.first < item.length + item.rotation)
    high = steps_before(index_at(mine.steps - 1, mine, SETTING.step) + SETTING.step, schedule, SETTING.step)
    high = gl.where(has_rows, gl.minimum(high, steps), 0)

    sums, done = Sums(zeros(SETTING.qk_columns), zeros(SETTING.v_columns)), 0
    seen_by_context = (own.first > 0) & (mine.middle_step > 0) & (high > 0)
    if ROLE.as_keys and SETTING.has_few_context_tokens and seen_by_context:
        # Of the first tile's queries, only the context sees later keys, and a narrow product covers that.
        tile = tile_at(0, schedule, stream, streamed)
        context = Tile(tile.first, tile.qk.slice(0, FEW), tile.v.slice(0, FEW))
        sums = add_tile(sums, own, context, rule, half_alpha, shrink, SETTING, ROLE)
        release(stream, streamed)
        done = 1
    low = gl.minimum(steps_before(index_at(done, mine, SETTING.step), schedule, SETTING.step), high)
    pass_over(stream, streamed + done, streamed + low)
    sums = add_run(
        sums, own, Run(low, high, schedule, stream, streamed), rule, half_alpha, shrink, SETTING, ROLE
    )
    pass_over(stream, streamed + high, streamed + steps)
    return sums, streamed + steps


@gluon.jit
def serve(
    queue,
    tensors,
    owned,
    stream,
    notes,
    note,
    group,
    turn,
    slot,
    streamed,
    half_alpha,
    scale,
    SETTING: gl.constexpr,
    ROLE: gl.constexpr,
):
    """Computes and stores this group's rows of an item. Returns the new count of tiles streamed."""
    item, is_retry = item_of(queue, gl.maximum(note, ~note), SETTING, ROLE), (note < 0) & SETTING.retries
    place = slot * SETTING.groups + group
    own = Tile(first_of_group(item, group, slot, SETTING), matrix(owned.qk, place), matrix(owned.v, place))
    rotated_rows = gl.minimum(own.first + ROWS - item.length, item.rotation) - gl.maximum(
        own.first - item.length, 0
    )
    if queue.context is not None and not ROLE.as_keys and rotated_rows > 0:
        load_rotated(own.qk, tensors.q, item, own.first)
        if ROLE.sums_dscores:
            load_rotated(own.v, tensors.dout, item, own.first)
    shrink = gl.where(is_retry, SHRINK, 1.0)
    sums, streamed = sum_over_stream(queue, item, own, stream, streamed, half_alpha, shrink, SETTING, ROLE)
    if SETTING.retries:
        overflows = ~is_retry & (overflowed(sums.graded) | overflowed(sums.weighted))
        write_number(notes.overflows.index(place), overflows.to(gl.int32))
    scale *= gl.where(is_retry, 1 / SHRINK, 1.0)
    if ROLE.sums_dscores:
        graded = in_vectors(sums.graded * (half_alpha * scale), own.qk)
    if ROLE.sums_weights:
        weighted = in_vectors(sums.weighted * scale, own.v)
    fence_async_shared()  # ahead of the stores, or it would wait for them
    release(owned, turn)
    if ROLE.sums_dscores:
        store_result(graded, tensors.dk if ROLE.as_keys else tensors.dq, item, own.first, is_retry)
    if ROLE.sums_weights:
        store_result(weighted, tensors.dv if ROLE.as_keys else tensors.out, item, own.first, is_retry)
    return streamed


@gluon.jit
def consume(group, shared, SETTING: gl.constexpr):
    queue, tensors, owned, stream, notes, half_alpha, scale = shared
    turn, streamed, idle_turns = 0, 0, 0
    while idle_turns < SETTING.last_idle_turn:
        slot = wait_until_full(owned, turn)
        note = read_number(notes.tickets.index(slot))
        ticket = gl.maximum(note, ~note)
        if ticket < queue.tickets:
            for role in gl.static_range(len(SETTING.roles)):
                if ticket % len(SETTING.roles) == role:
                    streamed = serve(
                        queue,
                        tensors,
                        owned,
                        stream,
                        notes,
                        note,
                        group,
                        turn,
                        slot,
                        streamed,
                        half_alpha,
                        scale,
                        SETTING,
                        gl.constexpr(SETTING.roles[role]),
                    )
            idle_turns = 0
        else:
            if SETTING.retries:
                write_number(notes.overflows.index(slot * SETTING.groups + group), 0)
                release(owned, turn)
            idle_turns += 1
        turn += 1
