"""The fifth product: a block of keys' term of dq, for each streamed tile of queries.

Both groups leave their score gradients in shared memory. One step later, when the other has surely done so
too, each multiplies them all by its own half of k's columns. In its turn, it adds the result to the tile's
cell. The first turn stores instead, and the last writes dq, so no other pass touches the scratch.

Keep the last turn short. It falls to a sequence's first block, which is also the last item to end. That is
why the layer's silu and sums of dq have a kernel of their own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...gluon.ring import release, wait_until_empty, wait_until_full
from ..tile.mask import rule_type
from ..tile.schedule import index_at
from .queue import ROWS, schedule_of
from .ragged import matrix
from .rows import own_rows, vector_layout
from .stream import EXCHANGES
from .sums import Feed, Silu, Sums, add_step, cells_in, own_tile, product_layout, zeros
from .turns import IS_FIRST, IS_LAST, end_turn, take_turn

HALF = gl.constexpr(64)  # of dq's columns
HALF_CELL = gl.constexpr(ROWS.value * HALF.value)


@gluon.jit
def in_thread_order(tile):
    """Moves no value, and gives each thread runs of four, so that a warp adds 512 contiguous bytes."""
    return tile.reshape([4, 2, 8, 8, 4, 2]).permute((3, 0, 2, 4, 1, 5)).reshape([HALF_CELL])


@gluon.jit
def as_tile(values):
    """The inverse."""
    tile = values.reshape([8, 4, 8, 4, 2, 2]).permute((1, 4, 2, 0, 3, 5)).reshape([ROWS, HALF])
    return gl.convert_layout(tile, product_layout(HALF), assert_trivial=True)


@gluon.jit
def term_of_dq(given, count, zero, GROUP: gl.constexpr, SETTING: gl.constexpr):
    """As in `own_tile`, the zero spares registers."""
    exchange, term = given.stream.exchange, zeros(HALF)
    first_tile = wait_until_full(exchange.ring, count) * SETTING.groups
    for group in gl.static_range(gl.constexpr(SETTING.groups)):
        dscores = exchange.tiles.index(first_tile + group).permute((1, 0))
        keys = matrix(given.owned.qk, group + zero).slice(HALF * GROUP, HALF, dim=1)
        term = warpgroup_mma(dscores, keys, term, use_acc=group > 0, is_async=True)
    term = warpgroup_mma_wait(0, deps=[term])
    release(exchange.ring, count)
    return term


@gluon.jit
def add_to_dq(given, item, first, count, zero, GROUP: gl.constexpr, SETTING: gl.constexpr):
    """For the streamed tile of that count, which starts at `first`."""
    note = take_turn(given.turns, count)
    half_cell = given.cells_ptr + (note // 4 * 2 + GROUP).to(gl.int64) * HALF_CELL
    pointers = half_cell + gl.arange(0, HALF_CELL, in_thread_order(zeros(HALF)).type.layout)
    if note & IS_LAST != 0:  # the load goes first, so that the product hides it
        earlier = gl.load(pointers, note & IS_FIRST == 0, other=0.0, cache_modifier=".cg")
        dq = term_of_dq(given, count, zero, GROUP, SETTING) + as_tile(earlier)
        dq *= given.half_alpha * given.scale
        row, column = cells_in(product_layout(HALF), HALF)
        targets, mask = own_rows(given.tensors.dq, item, first, (row + zero, column + HALF * GROUP))
        gl.store(targets, dq.to(targets.dtype.element_ty), mask)
    else:
        term = in_thread_order(term_of_dq(given, count, zero, GROUP, SETTING))
        if note & IS_FIRST != 0:
            gl.store(pointers, term)
        else:
            gl.atomic_add(pointers, term, sem="relaxed")
    end_turn(given.turns, count)


@gluon.jit
def sum_with_dq(given, item, place, streamed, GROUP: gl.constexpr, SETTING: gl.constexpr, ROLE: gl.constexpr):
    """`sum_over_stream`, but both groups take every step."""
    rule = rule_type()(item.length, item.targets, given.queue.context, given.queue.window, None)
    schedule = schedule_of(item, rule, item.first, SETTING.block, SETTING, ROLE)
    feed, silu = Feed(given.stream, streamed, schedule, None), Silu(rule, given.half_alpha, 1.0)
    sums, steps = Sums(zeros(SETTING.qk_columns), zeros(SETTING.v_columns)), schedule.steps
    if item.targets < 0:
        cells = cells_in(vector_layout(SETTING.qk_columns, False), SETTING.qk_columns)
        pointers, mask = own_rows(given.tensors.dq, item, place.first, cells)
        gl.store(pointers, 0.0, mask)
        steps = 0
    for step in range(steps + 1):
        if step < steps:
            sums = add_step(sums, own_tile(place, step >> 30), feed, step, silu, ROWS, SETTING, ROLE)
        if step > 0:
            first = index_at(step - 1, schedule, ROWS)
            add_to_dq(given, item, first, streamed + step - 1, step >> 30, GROUP, SETTING)
    # dk leaves through this group's tile of k, which the other group's last term reads.
    wait_until_empty(given.stream.exchange.ring, streamed + steps - 1 + EXCHANGES)
    return sums, streamed + steps
