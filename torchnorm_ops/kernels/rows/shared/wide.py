"""Rows too wide for registers, which are cut into chunks of BLOCK columns and read twice.

Forward, a program takes its row's moments on the way out, and writes the results on the way back, when the
L2 cache still holds part of the row. A row that fits is the case of a single step, which does both.

Backward keeps the parameters' gradients in registers, so each chunk has programs of its own, and the
kernel runs twice. The first run, the reduction pass, has no outputs but two sums for each chunk, so the rest
of it compiles away. The second run adds those up in place of its own.

A row of two chunks can instead go to a pair of programs, each of which also sums the other's chunk. They run
side by side, so the L2 cache serves that second read.
"""

import triton
import triton.language as tl


@triton.jit
def forward_steps(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    return (WIDTH - 1) // BLOCK * 2 + 1


@triton.jit
def chunk_at(step, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The first column of this step's chunk, whether to add it to the moments, and whether to write it."""
    TURN: tl.constexpr = (WIDTH - 1) // BLOCK
    return tl.minimum(step, 2 * TURN - step) * BLOCK, step <= TURN, step >= TURN


@triton.jit
def own_chunk(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The first column of a backward program."""
    return tl.program_id(1) * BLOCK if WIDTH > BLOCK else 0


@triton.jit
def partners_chunk(BLOCK: tl.constexpr):
    return (1 - tl.program_id(1)) * BLOCK


@triton.jit
def in_pass_order(tile, tiles, sums_out_ptr):
    """The reduction pass takes a program's tiles last to first, so the second run starts in the cache."""
    if sums_out_ptr is not None:
        first = tl.program_id(0)
        tile = first + (tiles - 1 - tile) // tl.num_programs(0) * tl.num_programs(0)
    return tile


@triton.jit
def store_chunk_sums(pointer, row, row_mask, first, second):
    if pointer is not None:
        pointer += (row * tl.num_programs(1) + tl.program_id(1)) * 2
        tl.store(pointer, first, row_mask)
        tl.store(pointer + 1, second, row_mask)


@triton.jit
def load_row_sums(pointer, row, row_mask, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """As scalars if the tile has one row. Tensors would cost layout conversions."""
    CHUNKS: tl.constexpr = (WIDTH - 1) // BLOCK + 1
    chunk = tl.arange(0, triton.next_power_of_2(CHUNKS))[None, :]
    pointer += (row * CHUNKS + chunk) * 2
    mask = row_mask & (chunk < CHUNKS)
    AXIS: tl.constexpr = None if row.shape[0] == 1 else 1
    first = tl.sum(tl.load(pointer, mask, other=0.0), AXIS, keep_dims=AXIS is not None)
    return first, tl.sum(tl.load(pointer + 1, mask, other=0.0), AXIS, keep_dims=AXIS is not None)
