"""One program stays on each SM, with three warp groups.

Two consumers multiply 64 rows of a tile each, and leave the rounded result in shared memory. The finisher
runs the epilogue on it while they multiply the next tile. So the epilogue's memory traffic is spread over the
whole matmul, instead of coming from all SMs at once.

ptxas needs 154 registers for an instruction with 256 columns, which allows twelve warps. None is left for a
producer, so the second consumer also issues the TMA copies.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from ..common.tile import widen
from ..gluon.ring import (
    allocate_ring,
    release,
    slot_at,
    wait_until_empty,
    wait_until_full,
    warp_barrier,
)
from ..gluon.tma import async_load
from . import tiles

ROWS, COLUMNS, STEP = gl.constexpr(tiles.ROWS), gl.constexpr(tiles.COLUMNS), gl.constexpr(tiles.STEP)
SHARE = gl.constexpr(64)  # a consumer's rows
PIECE = gl.constexpr(4096)  # the elements of each product that the epilogue takes at once
STAGES = gl.constexpr(3)  # as many as fit beside a finished tile


class Operands(NamedTuple):
    """Descriptors, and the ring of their steps in shared memory."""

    x: Any
    weights: Any
    ring: Any
    x_steps: Any
    weight_steps: Any


class Finished(NamedTuple):
    """A rounded tile on its way to the finisher. The ring has a slot for each consumer."""

    ring: Any
    shares: Any


class Cursor(NamedTuple):
    """The next step to copy."""

    count: Any
    tile: Any
    row: Any
    column: Any
    depth: Any


@gluon.jit
def tile_count(rows, SETTING: gl.constexpr):
    return gl.cdiv(rows, ROWS) * SETTING.tiles_across


@gluon.jit
def corner_of(tile, rows, SETTING: gl.constexpr):
    """Tiles go down a band's columns and snake from band to band. Any past the end stand for the last."""
    ACROSS: gl.constexpr = SETTING.tiles_across
    BAND: gl.constexpr = SETTING.band
    tile = gl.minimum(tile, tile_count(rows, SETTING) - 1)
    band, within = tile // (BAND * ACROSS), tile % (BAND * ACROSS)
    height = gl.minimum(gl.cdiv(rows, ROWS) - band * BAND, BAND)
    across = gl.where(band % 2 == 0, within // height, ACROSS - 1 - within // height)
    return (band * BAND + within % height) * ROWS, across * SETTING.columns


@gluon.jit
def copy_step(operands, cursor, rows, SETTING: gl.constexpr):
    """Returns the cursor for the step after it."""
    count, tile, row, column, depth = cursor
    if tile < tile_count(rows, SETTING):
        slot = wait_until_empty(operands.ring, count)
        full, step = operands.ring.full.index(slot), operands.weight_steps.index(slot)
        mbarrier.expect(full, (ROWS + COLUMNS) * STEP * 2)
        async_load(operands.x, [row, depth], full, operands.x_steps.index(slot))
        if SETTING.transposed:
            for n in gl.static_range(len(operands.weights)):
                share = step.slice(n * SETTING.columns, SETTING.columns)
                async_load(operands.weights[n], [column, depth], full, share)
        else:
            async_load(operands.weights[0], [depth, column], full, step)
    depth += STEP
    if depth >= SETTING.depth:
        tile, depth = tile + gl.num_programs(0), 0
        row, column = corner_of(tile, rows, SETTING)
    return Cursor(count + 1, tile, row, column, depth)


@gluon.jit
def bias_of(bias_ptrs, tile, rows, SETTING: gl.constexpr):
    """One register for each thread, so it can be loaded a tile ahead."""
    _, first = corner_of(tile, rows, SETTING)
    column, loaded = first + gl.arange(0, COLUMNS, gl.BlockedLayout([2], [32], [4], [0])), ()
    for n in gl.static_range(len(bias_ptrs)):
        loaded += (gl.load(bias_ptrs[n] + column, column < SETTING.width),)
    return loaded


@gluon.jit
def first_sums(bias):
    """The bias, if there is one, so that it is added before the rounding."""
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16])
    sums = gl.zeros([SHARE, COLUMNS], gl.float32, SUMS)
    if len(bias) > 0:
        sums, _ = gl.broadcast(
            gl.convert_layout(bias[0].to(gl.float32), gl.SliceLayout(0, SUMS))[None, :], sums
        )
    return sums


@gluon.jit
def hand_over(sums, finished, turn, GROUP: gl.constexpr):
    wait_until_empty(finished.ring, turn)
    finished.shares.index(GROUP).store(sums.to(finished.shares.dtype))
    warp_barrier()
    mbarrier.arrive(finished.ring.full.index(GROUP))


@gluon.jit
def consume(GROUP: gl.constexpr, operands, bias_ptrs, finished, rows, SETTING: gl.constexpr):
    ring, count, turn = operands.ring, gl.to_tensor(0), gl.to_tensor(GROUP)
    if GROUP == 1:
        row, column = corner_of(gl.program_id(0), rows, SETTING)
        cursor = Cursor(count, gl.program_id(0), row, column, depth=gl.to_tensor(0))
        for _ in gl.static_range(STAGES - 1):
            cursor = copy_step(operands, cursor, rows, SETTING)
    bias = bias_of(bias_ptrs, gl.program_id(0), rows, SETTING)
    for tile in range(gl.program_id(0), tile_count(rows, SETTING), gl.num_programs(0)):
        sums = warpgroup_mma_init(first_sums(bias))
        bias = bias_of(bias_ptrs, tile + gl.num_programs(0), rows, SETTING)
        for depth in range(0, SETTING.depth, STEP):
            slot = wait_until_full(ring, count)
            x, weight = operands.x_steps.index(slot), operands.weight_steps.index(slot)
            if SETTING.transposed:
                weight = weight.permute((1, 0))
            sums = warpgroup_mma(x.slice(GROUP * SHARE, SHARE), weight, sums, is_async=True)
            sums = warpgroup_mma_init(warpgroup_mma_wait(1, deps=[sums]))
            mbarrier.arrive(ring.empty.index(slot_at(ring, count - 1)), pred=depth > 0)
            if GROUP == 1:  # into the slot that the step before has left
                cursor = copy_step(operands, cursor, rows, SETTING)
            count += 1
        total = warpgroup_mma_wait(0, deps=[sums])
        release(ring, count - 1)
        hand_over(total, finished, turn, GROUP)
        turn += 2


@gluon.jit
def prefetch(matrices, first_row, first_column, rows, SETTING: gl.constexpr):
    """A piece of each, into the L2 cache. The finisher alone has too few loads in flight."""
    LINES: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    row = gl.minimum(first_row + gl.arange(0, PIECE // COLUMNS, gl.SliceLayout(1, LINES)), rows - 1)
    column = first_column + COLUMNS // 8 * gl.arange(0, 8, gl.SliceLayout(0, LINES))
    lines = row.to(gl.int64)[:, None] * SETTING.width + gl.minimum(column, SETTING.width - 1)[None, :]
    for n in gl.static_range(len(matrices)):
        gl.inline_asm_elementwise(
            "prefetch.global.L2 [$1];", "=r,l", [matrices[n] + lines], gl.int32, False, 1
        )


@gluon.jit
def finish_share(
    share, corner, next_corner, reads, others, rows, EPILOGUE: gl.constexpr, SETTING: gl.constexpr
):
    """A piece is as wide as the tile, which suits the DRAM. Prefetched any earlier, it would be evicted."""
    ACROSS: gl.constexpr = SETTING.columns
    DOWN: gl.constexpr = PIECE // ACROSS
    VECTORS: gl.constexpr = gl.BlockedLayout([1, 8], [COLUMNS // ACROSS, ACROSS // 8], [4, 1], [1, 0])
    first_row, first_column = corner
    column = first_column + gl.arange(0, ACROSS, gl.SliceLayout(0, VECTORS))[None, :]
    for top in gl.static_range(0, SHARE, DOWN):
        if top + DOWN < SHARE:
            prefetch(reads, first_row + top + DOWN, first_column, rows, SETTING)
        else:
            prefetch(reads, next_corner[0], next_corner[1], rows, SETTING)
        row, products = (first_row + top + gl.arange(0, DOWN, gl.SliceLayout(1, VECTORS)))[:, None], ()
        for left in gl.static_range(0, COLUMNS, ACROSS):
            products += (widen(share.slice(top, DOWN).slice(left, ACROSS, dim=1).load(VECTORS)),)
        place = row.to(gl.int64), column, (row < rows) & (column < SETTING.width), SETTING.width
        EPILOGUE(*products, place, *reads, *others)


@gluon.jit
def finish(finished, reads, others, rows, EPILOGUE: gl.constexpr, SETTING: gl.constexpr):
    turn = 0
    for tile in range(gl.program_id(0), tile_count(rows, SETTING), gl.num_programs(0)):
        row, column = corner_of(tile, rows, SETTING)
        next_row, next_column = corner_of(tile + gl.num_programs(0), rows, SETTING)
        for _ in range(2):
            group = wait_until_full(finished.ring, turn)
            corner = row + group * SHARE, column
            after = gl.where(group == 0, row + SHARE, next_row), gl.where(group == 0, column, next_column)
            finish_share(finished.shares.index(group), corner, after, reads, others, rows, EPILOGUE, SETTING)
            warp_barrier()
            release(finished.ring, turn)
            turn += 1


@gluon.jit(do_not_specialize=["rows"])
def hopper_matmul(
    x, weight, other_weight, bias_ptrs, reads, others, rows, EPILOGUE: gl.constexpr, SETTING: gl.constexpr
):
    """Calls `EPILOGUE(*products, place, *reads, *others)` on every piece of x times each weight.

    x and the weights are descriptors, so the copy engine fills in zeros past their edges.
    """
    WEIGHT_STEPS: gl.constexpr = [STAGES, COLUMNS, STEP] if SETTING.transposed else [STAGES, STEP, COLUMNS]
    operands = Operands(
        x,
        weights=(weight,) if other_weight is None else (weight, other_weight),
        ring=allocate_ring(STAGES, 2),
        x_steps=gl.allocate_shared_memory(x.dtype, [STAGES, ROWS, STEP], x.layout),
        weight_steps=gl.allocate_shared_memory(x.dtype, WEIGHT_STEPS, x.layout),
    )
    finished = Finished(
        ring=allocate_ring(2, 1),
        shares=gl.allocate_shared_memory(x.dtype, [2, SHARE, COLUMNS], x.layout),
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (finish, (finished, reads, others, rows, EPILOGUE, SETTING)),
            (consume, (0, operands, bias_ptrs, finished, rows, SETTING)),
            (consume, (1, operands, bias_ptrs, finished, rows, SETTING)),
        ],
        [4, 4],
        [168, 168],
    )
