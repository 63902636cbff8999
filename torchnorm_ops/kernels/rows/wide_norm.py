"""The plain norms of wide rows, in one read each way. Only a Hopper GPU runs them.

A team of programs shares each row, with a chunk for each. A program posts its chunk's sums, and keeps the
chunk in registers until the others' have arrived.

A team's programs are adjacent in the grid. A GPU starts programs in that order, so whole teams run and finish
even if other work leaves room for only a few.
"""

import triton
import triton.language as tl

from ..common.tile import load, load_parameter, row_sum, store, tile_columns, tile_rows, trim
from ..runtime.overlap import let_next_kernel_start
from .norm_steps import past_token_gaps, through_activation, write_y
from .shared.forward_loop import tile_type
from .shared.mailboxes import collect, post
from .shared.standardize import (
    divide,
    gradient_sums,
    restandardize,
    standardize_grad,
    statistics,
    store_statistics,
)


@triton.jit
def team_moments(x, first, column, mailboxes_ptr, CENTER: tl.constexpr, WIDTH: tl.constexpr):
    """The whole row's mean, and its sum of squares about that."""
    BLOCK: tl.constexpr = x.shape[1]
    CHUNKS: tl.constexpr = (WIDTH - 1) // BLOCK + 1
    mean, squares = tl.zeros((1, 1), tl.float32), row_sum(x * x)
    if CENTER:
        columns = tl.minimum(WIDTH - first, BLOCK)
        rough = divide(row_sum(x), columns)
        deviation = trim(x - rough, column, WIDTH)
        squares, residue = row_sum(tl.join(deviation * deviation, deviation)).split()
        error = divide(residue, columns)
        mean, squares = rough + error, tl.abs(squares - residue * error)
    post(mailboxes_ptr + first // BLOCK, mean, squares)
    means, all_squares = collect(mailboxes_ptr, CHUNKS)
    if CENTER:
        counts = tl.minimum(tl.maximum(WIDTH - tl.arange(0, means.shape[0]) * BLOCK, 0), BLOCK)
        row_mean = (tl.sum(means.to(tl.float64) * counts) * (tl.full((), 1, tl.float64) / WIDTH)).to(
            tl.float32
        )
        all_squares += (means - row_mean) * counts * (means - row_mean)
    else:
        row_mean = tl.zeros((), tl.float32)
    return row_mean, tl.sum(all_squares)


@triton.jit(do_not_specialize=["rows", "heads"])
def wide_norm_forward(
    x_ptr,
    weight_ptr,
    bias_ptr,
    skip_bias_ptr,
    y_ptr,
    stats_ptr,
    skip_ptr,
    mailboxes_ptr,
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
    """As `norm_forward`, with a program for each chunk."""
    CHUNKS: tl.constexpr = (WIDTH - 1) // BLOCK + 1
    team, first = (tl.program_id(0) // CHUNKS).to(tl.int64), tl.program_id(0) % CHUNKS * BLOCK
    row, column = tile_rows(team, ROWS), tile_columns(first, ROWS, BLOCK)
    mask = column < WIDTH
    x = load(past_token_gaps(x_ptr, row, heads, x_gap, x_2d_stride, WIDTH), row, column, mask, WIDTH, x_gap)
    mean, rstd = statistics(
        team_moments(x, first, column, mailboxes_ptr + team * CHUNKS, CENTER, WIDTH), eps, WIDTH
    )
    tile = tile_type()(row=row, row_mask=True, first=first, column=column, mask=mask, writes=True)
    xhat = (x - mean if CENTER else x) * rstd
    write_y(
        tile,
        xhat,
        x,
        y_ptr,
        skip_ptr,
        weight_ptr,
        bias_ptr,
        skip_bias_ptr,
        weight_offset,
        ACTIVATION,
        ROUND_TO,
        WIDTH,
    )
    store_statistics(stats_ptr, team, first == 0, mean, rstd, CENTER)


@triton.jit
def finish_row(
    row,
    mask,
    kept,
    column,
    mailboxes_ptr,
    dx_ptr,
    BYPASSES: tl.constexpr,
    CENTER: tl.constexpr,
    WIDTH: tl.constexpr,
):
    dxhat, xhat, rstd, bypass = kept
    CHUNKS: tl.constexpr = (WIDTH - 1) // column.shape[1] + 1
    along_xhat, along_ones = collect(mailboxes_ptr + row * CHUNKS, CHUNKS)
    sums = tl.sum(along_xhat), tl.sum(along_ones)
    dx = standardize_grad(dxhat, xhat, rstd, sums, CENTER, WIDTH)
    store(dx_ptr, row, column, mask, WIDTH, dx + bypass if BYPASSES else dx)


@triton.jit(do_not_specialize=["rows", "heads"])
def wide_norm_backward(
    x_ptr,
    dy_ptr,
    dskip_ptr,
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
    dskip_gap,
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
    DEFER: tl.constexpr = True,
):
    """As `norm_backward`. `sums_in_ptr` is to a mailbox for each chunk of each row."""
    let_next_kernel_start(OVERLAP)
    chunk, team, teams = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.num_programs(1)
    column = tile_columns(chunk * BLOCK, ROWS, BLOCK)
    mask = column < WIDTH if WIDTH % BLOCK else column >= 0
    weight = load_parameter(weight_ptr, column, mask, 1.0, weight_offset)
    bias = load_parameter(bias_ptr, column, mask, 0.0)
    zeros = tl.zeros((ROWS, BLOCK), tl.float32)
    dweight, dbias, dskip_sums = zeros, zeros, zeros
    BYPASSES: tl.constexpr = ACTIVATION == "swish" or dskip_ptr is not None
    kept = zeros, zeros, tl.zeros((ROWS, 1), tl.float32), zeros
    for tile in tl.range(team, rows, teams, num_stages=STAGES):
        row = tile_rows(tile, ROWS)
        x = load(
            past_token_gaps(x_ptr, row, heads, x_gap, x_2d_stride, WIDTH), row, column, mask, WIDTH, x_gap
        )
        dy = load(dy_ptr, row, column, mask, WIDTH, dy_gap)
        if RELOAD:
            weight = load_parameter(weight_ptr, column, mask, 1.0, weight_offset)
            bias = load_parameter(bias_ptr, column, mask, 0.0)
        xhat, rstd = restandardize(x, row, True, stats_ptr, CENTER)
        dnormed, weighted, bypass = through_activation(dy, x, xhat, weight, bias, ACTIVATION, ROUND_TO)
        dxhat, xhat = tl.where(mask, dnormed * weight, 0.0), tl.where(mask, xhat, 0.0)
        post(
            sums_in_ptr + tile * tl.num_programs(0) + chunk,
            *gradient_sums(dxhat, xhat, row, True, None, None, CENTER, WIDTH),
        )
        dweight += dnormed * weighted
        dbias += dnormed
        if dskip_ptr is not None:
            dskip = load(dskip_ptr, row, column, mask, WIDTH, dskip_gap)
            bypass, dskip_sums = bypass + dskip, dskip_sums + dskip
        now = dxhat, xhat, rstd, bypass + zeros
        if DEFER:
            finish_row(
                tl.maximum(tile - teams, team),
                mask & (tile > team),
                kept,
                column,
                sums_in_ptr,
                dx_ptr,
                BYPASSES,
                CENTER,
                WIDTH,
            )
            kept = now
        else:
            finish_row(tile, mask, now, column, sums_in_ptr, dx_ptr, BYPASSES, CENTER, WIDTH)
    if DEFER:  # noqa: SIM102
        if team < rows:
            last = team + (rows - 1 - team) // teams * teams
            finish_row(last, mask, kept, column, sums_in_ptr, dx_ptr, BYPASSES, CENTER, WIDTH)
    store(dweight_ptr, team, column, mask, WIDTH, dweight)
    store(dbias_ptr, team, column, mask, WIDTH, dbias)
    store(dskip_sums_ptr, team, column, mask, WIDTH, dskip_sums)
