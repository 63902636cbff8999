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

from ..attention.hopper.ragged import async_load
from ..attention.hopper.ring import (
    allocate_ring,
    release,
    slot_at,
    wait_until_empty,
    wait_until_full,
    warp_barrier,
)
from ..common.tile import widen
from . import tiles

ROWS, COLUMNS, STEP = gl.constexpr(tiles.ROWS), gl.constexpr(tiles.COLUMNS), gl.constexpr(tiles.STEP)
PIECE = gl.constexpr(64)  # the rows and the columns that the epilogue takes at once
PIECES = gl.constexpr(tiles.COLUMNS // 64)  # of one consumer
STAGES = gl.constexpr(3)  # as many as fit beside a finished tile
BAND = gl.constexpr(16)  # tiles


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
    pieces: Any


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
    """Tiles go down a band's columns and snake from band to band, so those in flight share the L2 cache."""
    ACROSS: gl.constexpr = SETTING.tiles_across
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
        row, column = corner_of(gl.minimum(tile, tile_count(rows, SETTING) - 1), rows, SETTING)
    return Cursor(count + 1, tile, row, column, depth)


@gluon.jit
def halves(sums):
    left, right = sums.reshape([PIECE, 2, sums.shape[1] // 2]).permute((0, 2, 1)).split()
    HALF: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, sums.shape[1] // 2, 16])
    return (
        gl.convert_layout(left, HALF, assert_trivial=True),
        gl.convert_layout(right, HALF, assert_trivial=True),
    )


@gluon.jit
def hand_over(sums, finished, turn, GROUP: gl.constexpr):
    left, right = halves(sums)
    pieces = halves(left) + halves(right)
    wait_until_empty(finished.ring, turn)
    for n in gl.static_range(PIECES):
        finished.pieces.index(GROUP * PIECES + n).store(pieces[n].to(finished.pieces.dtype))
    warp_barrier()
    mbarrier.arrive(finished.ring.full.index(GROUP))


@gluon.jit
def consume(GROUP: gl.constexpr, operands, finished, rows, SETTING: gl.constexpr):
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16])
    ring, count, turn = operands.ring, gl.to_tensor(0), gl.to_tensor(GROUP)
    if GROUP == 1:
        row, column = corner_of(gl.program_id(0), rows, SETTING)
        cursor = Cursor(count, gl.program_id(0), row, column, depth=gl.to_tensor(0))
        for _ in gl.static_range(STAGES - 1):
            cursor = copy_step(operands, cursor, rows, SETTING)
    for _tile in range(gl.program_id(0), tile_count(rows, SETTING), gl.num_programs(0)):
        sums = warpgroup_mma_init(gl.zeros([PIECE, COLUMNS], gl.float32, SUMS))
        for depth in range(0, SETTING.depth, STEP):
            slot = wait_until_full(ring, count)
            x, weight = operands.x_steps.index(slot), operands.weight_steps.index(slot)
            if SETTING.transposed:
                weight = weight.permute((1, 0))
            sums = warpgroup_mma(x.slice(GROUP * PIECE, PIECE), weight, sums, is_async=True)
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
    """A consumer's share of each, into the L2 cache. The finisher alone has too few loads in flight."""
    LINES: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0])
    row = gl.minimum(first_row + gl.arange(0, PIECE, gl.SliceLayout(1, LINES)), rows - 1)
    column = gl.minimum(
        first_column + PIECE * gl.arange(0, PIECES, gl.SliceLayout(0, LINES)), SETTING.width - 1
    )
    lines = row.to(gl.int64)[:, None] * SETTING.width + column[None, :]
    for n in gl.static_range(len(matrices)):
        gl.inline_asm_elementwise(
            "prefetch.global.L2 [$1];", "=r,l", [matrices[n] + lines], gl.int32, False, 1
        )


@gluon.jit
def finish(finished, reads, others, rows, EPILOGUE: gl.constexpr, SETTING: gl.constexpr):
    VECTORS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    WEIGHTS: gl.constexpr = SETTING.weights
    EACH: gl.constexpr = PIECES // WEIGHTS
    turn = 0
    for tile in range(gl.program_id(0), tile_count(rows, SETTING), gl.num_programs(0)):
        first_row, first_column = corner_of(tile, rows, SETTING)
        for _ in range(2):
            group = wait_until_full(finished.ring, turn)
            prefetch(reads, first_row + group * PIECE, first_column, rows, SETTING)
            row = (first_row + group * PIECE + gl.arange(0, PIECE, gl.SliceLayout(1, VECTORS)))[:, None]
            for n in range(EACH):
                column = first_column + n * PIECE + gl.arange(0, PIECE, gl.SliceLayout(0, VECTORS))[None, :]
                place = row.to(gl.int64), column, (row < rows) & (column < SETTING.width), SETTING.width
                products = ()
                for which in gl.static_range(WEIGHTS):
                    products += (
                        widen(finished.pieces.index(group * PIECES + which * EACH + n).load(VECTORS)),
                    )
                EPILOGUE(*products, place, *reads, *others)
            warp_barrier()
            release(finished.ring, turn)
            turn += 1


@gluon.jit(do_not_specialize=["rows"])
def hopper_matmul(
    x, weight, other_weight, reads, others, rows, EPILOGUE: gl.constexpr, SETTING: gl.constexpr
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
        pieces=gl.allocate_shared_memory(x.dtype, [2 * PIECES, PIECE, PIECE], x.layout),
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (finish, (finished, reads, others, rows, EPILOGUE, SETTING)),
            (consume, (0, operands, finished, rows, SETTING)),
            (consume, (1, operands, finished, rows, SETTING)),
        ],
        [4, 4],
        [168, 168],
    )
