"""The forward of a layer or RMS norm on wide rows, in one read. Only a Hopper GPU runs it.

A program keeps its row in registers as 16-bit values, and widens them anew for each use. Such a row takes
most of an SM, which has no room to load the next one meanwhile. So each program prefetches a later row into
the L2 cache.
"""

import triton
import triton.language as tl

from ..common.tile import (
    RUNS_PTX,
    load_packed,
    load_parameter,
    past_token_gaps,
    rounded,
    row_stride,
    row_sum,
    store,
    tile_columns,
    tile_rows,
    trim,
    widen,
)
from .shared.standardize import divide, moments_about, statistics, store_statistics

# Rows fetched much further ahead leave the cache before they are read.
ROWS_AHEAD = tl.constexpr(32)


@triton.jit
def prefetch(pointer, BYTES: tl.constexpr):
    """The instruction takes whole vectors of 16 bytes, so this leaves out the two that a row may cut."""
    if RUNS_PTX:
        tl.inline_asm_elementwise(
            """{
            .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0;
            @p cp.async.bulk.prefetch.L2.global [$1], $2;
            }""",
            constraints="=&r,l,r",
            args=[(pointer.to(tl.int64) + 15) & -16, tl.full((), BYTES - 16, tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def once_known(statistic, x):
    """Returns x, by a choice that the assembler cannot foresee. It would otherwise keep x widened.

    A GPU's arithmetic never gives a float with every bit set.
    """
    if RUNS_PTX:
        x = tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.eq.u32 p, $2, -1; selp.b32 $0, 0, $1, p; }",
            constraints="=r,r,r,r",
            args=[x, statistic],
            dtype=x.dtype,
            is_pure=True,
            pack=2,
        )
    return x


@triton.jit(do_not_specialize=["rows", "heads"])
def wide_norm_forward(
    x_ptr,
    weight_ptr,
    bias_ptr,
    y_ptr,
    stats_ptr,
    rows,
    heads,
    x_gap,
    x_2d_stride,
    eps,
    weight_offset,
    CENTER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROUND_TO: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """It is launched like `norm_forward`."""
    tl.static_assert(ACTIVATION == "none" and ROWS == 1 and WIDTH <= BLOCK)
    later = tl.program_id(0).to(tl.int64) + ROWS_AHEAD
    if later < rows:
        later_ptr = past_token_gaps(x_ptr, later, heads, x_gap, x_2d_stride, WIDTH)
        prefetch(later_ptr + later * row_stride(WIDTH, x_gap), 2 * WIDTH)
    row, column = tile_rows(tl.program_id(0), ROWS), tile_columns(0, ROWS, BLOCK)
    mask = column < WIDTH
    x = load_packed(
        past_token_gaps(x_ptr, row, heads, x_gap, x_2d_stride, WIDTH), row, column, mask, WIDTH, x_gap
    )
    if CENTER:
        rough = divide(row_sum(widen(x)), WIDTH)
        x = once_known(rough, x)
        error, squares = moments_about(rough, widen(x), column, WIDTH, x.dtype, WIDTH)
        moments = rough + error, squares
    else:
        z = trim(widen(x), column, WIDTH)
        moments = tl.zeros(row.shape, tl.float32), row_sum(z * z)
    mean, rstd = statistics(moments, eps, WIDTH)
    # In one piece, no store could precede the parameters' last load, and the results would spill.
    halves = once_known(rstd, x).reshape(ROWS, 2, BLOCK // 2).permute(0, 2, 1).split()
    for half in tl.static_range(2):
        z, column = widen(halves[half]), tile_columns(half * BLOCK // 2, ROWS, BLOCK // 2)
        mask = column < WIDTH
        y = rounded((z - mean if CENTER else z) * rstd, ROUND_TO)
        y *= load_parameter(weight_ptr, column, mask, 1.0, weight_offset, SHARED=True)
        store(y_ptr, row, column, mask, WIDTH, y + load_parameter(bias_ptr, column, mask, 0.0, SHARED=True))
    store_statistics(stats_ptr, row, True, mean, rstd, CENTER)
