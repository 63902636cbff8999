"""The backward of a layer or RMS norm on wide rows, in one read. Only a Hopper GPU runs it.

A team of programs shares each row, with a chunk for each. A program posts its chunk's sums, and keeps the
chunk in registers while it takes on the next row. By then the others' sums have arrived, so it seldom waits.

A team's programs are adjacent in the grid. A GPU starts programs in that order, so whole teams run and finish
even if other work leaves room for only a few.
"""

import triton
import triton.language as tl

from ..common.tile import load, load_parameter, past_token_gaps, rounded, store, tile_columns, tile_rows
from ..runtime.overlap import let_next_kernel_start
from .shared.mailboxes import collect, post
from .shared.standardize import gradient_sums, restandardize, standardize_grad


@triton.jit
def finish_row(row, column, mask, kept, mailboxes_ptr, dx_ptr, CENTER: tl.constexpr, WIDTH: tl.constexpr):
    CHUNKS: tl.constexpr = (WIDTH - 1) // column.shape[1] + 1
    dxhat, xhat, rstd = kept
    sums = collect(mailboxes_ptr + row * CHUNKS, CHUNKS)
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
    tl.static_assert(ACTIVATION == "none" and dskip_sums_ptr is None and ROWS == 1 and RELOAD)
    let_next_kernel_start(OVERLAP)
    chunk, team, teams = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.num_programs(1)
    column = tile_columns(chunk * BLOCK, ROWS, BLOCK)
    mask = column < WIDTH if WIDTH % BLOCK else column >= 0
    zeros = tl.zeros((ROWS, BLOCK), tl.float32)
    dweight, dbias, kept = zeros, zeros, (zeros, zeros, tl.zeros((ROWS, 1), tl.float32))
    for tile in tl.range(team, rows, teams, num_stages=STAGES):
        row = tile_rows(tile, ROWS)
        x_rows_ptr = past_token_gaps(x_ptr, row, heads, x_gap, x_2d_stride, WIDTH)
        x, dy = (
            load(x_rows_ptr, row, column, mask, WIDTH, x_gap),
            load(dy_ptr, row, column, mask, WIDTH, dy_gap),
        )
        weight = load_parameter(weight_ptr, column, mask, 1.0, weight_offset)
        xhat, rstd = restandardize(x, row, True, stats_ptr, CENTER)
        weighted = rounded(xhat, ROUND_TO)
        dxhat, xhat = tl.where(mask, dy * weight, 0.0), tl.where(mask, xhat, 0.0)
        along_xhat, along_ones = gradient_sums(dxhat, xhat, row, True, None, None, CENTER, WIDTH)
        post(sums_in_ptr + tile * tl.num_programs(0) + chunk, along_xhat, along_ones)
        dweight += dy * weighted
        dbias += dy
        previous = tl.maximum(tile - teams, team)  # carried over from that step, it would end the pipelining
        finish_row(previous, column, mask & (tile > team), kept, sums_in_ptr, dx_ptr, CENTER, WIDTH)
        kept = dxhat, xhat, rstd
    if team < rows:
        last = team + (rows - 1 - team) // teams * teams
        finish_row(last, column, mask, kept, sums_in_ptr, dx_ptr, CENTER, WIDTH)
    store(dweight_ptr, team, column, mask, WIDTH, dweight)
    store(dbias_ptr, team, column, mask, WIDTH, dbias)
