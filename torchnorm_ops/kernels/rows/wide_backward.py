"""The backward of a layer or RMS norm on wide rows, in one read. Only a Hopper GPU runs it.

A team of programs shares each row, with a chunk for each. A program posts its chunk's sums, and keeps the
chunk in registers while it takes on the next row. By then the others' sums have arrived, so it seldom waits.

A team's programs are adjacent in the grid. A GPU starts programs in that order, so whole teams run and finish
even if other work leaves room for only a few.
"""

import triton
import triton.language as tl

from ..common.tile import (
    load_packed,
    load_parameter,
    past_token_gaps,
    rounded,
    store,
    tile_columns,
    tile_rows,
    widen,
)
from ..runtime.overlap import let_next_kernel_start
from .shared.mailboxes import MAILBOXES_A_ROW, collect, post
from .shared.standardize import gradient_sums, standardize_grad


@triton.jit
def in_pairs(values):
    """A loop would otherwise carry each 16-bit value in a register of its own."""
    low, high = values.to(tl.uint16, bitcast=True).reshape(1, values.shape[1] // 2, 2).split()
    return low.to(tl.uint32) | high.to(tl.uint32) << 16


@triton.jit
def widen_pairs(pairs, DTYPE: tl.constexpr):
    bits = tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    return widen(bits.to(DTYPE, bitcast=True))


@triton.jit
def finish_row(
    row,
    column,
    mask,
    kept,
    weight,
    mailboxes_ptr,
    dx_ptr,
    X: tl.constexpr,
    DY: tl.constexpr,
    CENTER: tl.constexpr,
    WIDTH: tl.constexpr,
):
    x, dy, mean, rstd = kept
    dxhat, xhat = widen_pairs(dy, DY) * weight, (widen_pairs(x, X) - mean) * rstd
    sums = collect(mailboxes_ptr + row * MAILBOXES_A_ROW, (WIDTH - 1) // column.shape[1] + 1)
    store(dx_ptr, row, column, mask, WIDTH, standardize_grad(dxhat, xhat, rstd, sums, CENTER, WIDTH))


@triton.jit(do_not_specialize=["rows", "heads"])
def wide_norm_backward(
    x_ptr,
    dy_ptr,
    weight_ptr,
    bias_ptr,
    stats_ptr,
    dx_ptr,
    dweight_ptr,
    dbias_ptr,
    dskip_sums_ptr,
    sums_out_ptr,
    sums_in_ptr,
    rows,
    heads,
    x_gap,
    x_2d_stride,
    dy_gap,
    weight_offset,
    CENTER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROUND_TO: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REACH: tl.constexpr,
    STAGES: tl.constexpr,
    RELOAD: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """It is launched like `norm_backward`. `sums_in_ptr` is to a mailbox for each chunk of each row."""
    tl.static_assert(ACTIVATION == "none" and dskip_sums_ptr is None and ROWS == 1)
    let_next_kernel_start(OVERLAP)
    member, team, teams = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.num_programs(1)
    column = tile_columns(member * BLOCK, ROWS, BLOCK)
    mask = column < WIDTH if WIDTH % BLOCK else column >= 0
    weight = load_parameter(weight_ptr, column, mask, 1.0, weight_offset)
    X: tl.constexpr = x_ptr.dtype.element_ty
    DY: tl.constexpr = dy_ptr.dtype.element_ty
    dweight, dbias = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    no_pairs, zero = tl.zeros((ROWS, BLOCK // 2), tl.uint32), tl.zeros((ROWS, 1), tl.float32)
    kept = no_pairs, no_pairs, zero, zero
    for tile in tl.range(team, rows, teams, num_stages=STAGES):
        row = tile_rows(tile, ROWS)
        x_rows_ptr = past_token_gaps(x_ptr, row, heads, x_gap, x_2d_stride, WIDTH)
        x = load_packed(x_rows_ptr, row, column, mask, WIDTH, x_gap)
        dy = load_packed(dy_ptr, row, column, mask, WIDTH, dy_gap)
        rstd = tl.load(stats_ptr + row * (2 if CENTER else 1))
        mean = tl.load(stats_ptr + row * 2 + 1) if CENTER else zero
        xhat = tl.where(mask, (widen(x) - mean) * rstd, 0.0)
        dweight += widen(dy) * rounded(xhat, ROUND_TO)
        dbias += widen(dy)
        along_xhat, along_ones = gradient_sums(widen(dy) * weight, xhat, row, True, None, None, CENTER, WIDTH)
        post(sums_in_ptr + tile * MAILBOXES_A_ROW + member, along_xhat, along_ones)
        previous = tl.maximum(tile - teams, team)  # carried over from that step, it would end the pipelining
        finish_row(
            previous, column, mask & (tile > team), kept, weight, sums_in_ptr, dx_ptr, X, DY, CENTER, WIDTH
        )
        kept = in_pairs(x), in_pairs(dy), mean, rstd
    if team < rows:
        last = team + (rows - 1 - team) // teams * teams
        finish_row(last, column, mask, kept, weight, sums_in_ptr, dx_ptr, X, DY, CENTER, WIDTH)
    store(dweight_ptr, team, column, mask, WIDTH, dweight)
    store(dbias_ptr, team, column, mask, WIDTH, dbias)
