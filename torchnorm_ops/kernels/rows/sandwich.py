"""An RMS norm on each side of a residual sum. `xhat` is the first norm's, and `shat` the second's."""

from typing import Any

import triton
import triton.language as tl

from ...meta import sandwich as meta
from ...meta.common import Launch
from ..common.tile import load, load_parameter, rounded, row_sum, store, tile_columns, tile_rows, trim, widen
from ..runtime.overlap import let_next_kernel_start
from .shared.forward_loop import normalize_rows
from .shared.inputs import EPS, match_inputs, offset_numbers
from .shared.launch import Made, Pipelined, prepare_row_backward, prepare_row_forward, rounding_to
from .shared.partial_sums import store_partial
from .shared.standardize import gradient_sums, pair_of_sums, restandardize, standardize_grad, statistics
from .shared.wide import in_pass_order, own_chunk
from .tiling.work import Work


@triton.jit
def read_sandwiched_sum(
    tile,
    squares,
    x_ptr,
    x_gap,
    residual_ptr,
    residual_gap,
    weight0_ptr,
    weight_offset,
    total_ptr,
    x_stats_ptr,
    eps,
    ROUND_TO: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Also writes the sum, and the statistics of x. `squares` are those of x if it is wider than a tile."""
    in_row = tile.column < WIDTH
    x = load(x_ptr, tile.row, tile.column, tile.mask, WIDTH, x_gap)
    residual = load(residual_ptr, tile.row, tile.column, tile.mask, WIDTH, residual_gap)
    if x.shape[1] >= WIDTH:
        squares = row_sum(trim(x * x, tile.column, WIDTH))
    _, rstd = statistics((squares, squares), eps, WIDTH)
    branch = rounded(x * rstd, ROUND_TO) * load_parameter(
        weight0_ptr, tile.column, in_row, 1.0, weight_offset
    )
    total = widen((residual + widen(branch.to(x_ptr.dtype.element_ty))).to(total_ptr.dtype.element_ty))
    store(total_ptr, tile.row, tile.column, tile.mask & tile.writes, WIDTH, total)
    tl.store(x_stats_ptr + tile.row, rstd, tile.row_mask)
    return total, in_row


@triton.jit
def write_sandwiched(
    tile, shat, in_row, out_ptr, weight1_ptr, weight_offset, ROUND_TO: tl.constexpr, WIDTH: tl.constexpr
):
    weight1 = load_parameter(weight1_ptr, tile.column, in_row, 1.0, weight_offset)
    store(out_ptr, tile.row, tile.column, tile.mask, WIDTH, rounded(shat, ROUND_TO) * weight1)


@triton.jit(do_not_specialize=["rows"])
def sandwich_forward(
    x_ptr,
    residual_ptr,
    weight0_ptr,
    weight1_ptr,
    out_ptr,
    total_ptr,
    stats_ptr,
    x_stats_ptr,
    rows,
    x_gap,
    residual_gap,
    eps,
    weight_offset,
    ROUND_TO: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """total = residual + xhat·weight0, with each term and the sum rounded to its dtype. out = shat·weight1"""
    row = tile_rows(tl.program_id(0), ROWS)
    row_mask, squares = row < rows, tl.zeros((ROWS, 1), tl.float32)
    if WIDTH > BLOCK:
        for first in range(0, WIDTH, BLOCK):
            column = tile_columns(first, ROWS, BLOCK)
            x = load(x_ptr, row, column, row_mask & (column < WIDTH), WIDTH, x_gap)
            squares += row_sum(x * x)
    normalize_rows(
        READ=read_sandwiched_sum,
        read_arguments=(
            squares,
            x_ptr,
            x_gap,
            residual_ptr,
            residual_gap,
            weight0_ptr,
            weight_offset,
            total_ptr,
            x_stats_ptr,
            eps,
            ROUND_TO,
            WIDTH,
        ),
        WRITE=write_sandwiched,
        write_arguments=(out_ptr, weight1_ptr, weight_offset, ROUND_TO, WIDTH),
        row=row,
        row_mask=row_mask,
        eps=eps,
        stats_ptr=stats_ptr,
        CENTER=False,
        WIDTH=WIDTH,
        BLOCK=BLOCK,
    )


@triton.jit(do_not_specialize=["rows"])
def sandwich_backward(
    x_ptr,
    total_ptr,
    dout_ptr,
    dtotal_ptr,
    weight0_ptr,
    weight1_ptr,
    stats_ptr,
    x_stats_ptr,
    dx_ptr,
    dresidual_ptr,
    dweight0_ptr,
    dweight1_ptr,
    sums_out_ptr,
    sums_in_ptr,
    rows,
    x_gap,
    total_gap,
    dout_gap,
    dtotal_gap,
    weight_offset,
    ROUND_TO: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REACH: tl.constexpr,
    STAGES: tl.constexpr,
    RELOAD: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Through the second norm, then through the first:

    dresidual = standardize_grad(dout·weight1) + dtotal        dweight1 = Σ dout·shat
    dx        = standardize_grad(dresidual·weight0)            dweight0 = Σ dresidual·xhat
    """
    let_next_kernel_start(OVERLAP)
    column = tile_columns(own_chunk(WIDTH, BLOCK), ROWS, BLOCK)
    in_row = column < WIDTH
    weight0 = load_parameter(weight0_ptr, column, in_row, 1.0, weight_offset)
    weight1 = load_parameter(weight1_ptr, column, in_row, 1.0, weight_offset)
    dweight0, dweight1 = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    tiles = tl.cdiv(rows, ROWS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        row = tile_rows(in_pass_order(tile, tiles, sums_out_ptr), ROWS)
        row_mask = row < rows
        mask = row_mask & in_row
        x = load(x_ptr, row, column, mask, WIDTH, x_gap)
        total = load(total_ptr, row, column, mask, WIDTH, total_gap)
        dout = load(dout_ptr, row, column, mask, WIDTH, dout_gap)
        dtotal = load(dtotal_ptr, row, column, mask, WIDTH, dtotal_gap)
        if RELOAD:
            weight0 = load_parameter(weight0_ptr, column, in_row, 1.0, weight_offset)
            weight1 = load_parameter(weight1_ptr, column, in_row, 1.0, weight_offset)
        xhat, x_rstd = restandardize(x, row, row_mask, x_stats_ptr, False)
        shat, rstd = restandardize(total, row, row_mask, stats_ptr, False)
        dweight1 += dout * rounded(shat, ROUND_TO)
        dshat, shat, xhat = (
            trim(dout * weight1, column, REACH),
            trim(shat, column, REACH),
            trim(xhat, column, REACH),
        )
        # dresidual = direct − shat·pull is linear in the second norm's sum. So the first norm's sum need not
        # wait for it, and one reduction pass serves a wide row.
        direct, branch = trim(dshat * rstd + dtotal, column, REACH), xhat * weight0
        along_shat, alignment = pair_of_sums(
            dshat * shat, shat * branch, 2 * row, row_mask, sums_out_ptr, sums_in_ptr, WIDTH
        )
        along_branch, _ = gradient_sums(
            direct, branch, 2 * row + 1, row_mask, sums_out_ptr, sums_in_ptr, False, WIDTH
        )
        pull = along_shat * rstd * (1.0 / WIDTH)
        dresidual = direct - shat * pull
        store(dresidual_ptr, row, column, mask, WIDTH, dresidual)
        dweight0 += dresidual * rounded(xhat, ROUND_TO)
        sums = along_branch - pull * alignment, alignment
        store(
            dx_ptr,
            row,
            column,
            mask,
            WIDTH,
            standardize_grad(dresidual * weight0, xhat, x_rstd, sums, False, WIDTH),
        )
    store_partial(dweight0_ptr, dweight0, WIDTH)
    store_partial(dweight1_ptr, dweight1, WIDTH)


def _constants(a: meta.Forward) -> dict[str, Any]:
    return dict(ROUND_TO=rounding_to(a.x.dtype, wanted=a.round_before_weight))


def prepare_forward(a: meta.Forward) -> Launch:
    inputs = match_inputs(sandwich_forward, a, offset_numbers(a) | EPS)
    return prepare_row_forward(
        sandwich_forward, inputs, meta.Results, work=Work.BRANCH, constants=_constants(a)
    )


def prepare_backward(a: meta.Backward) -> Launch:
    return prepare_row_backward(
        sandwich_backward,
        match_inputs(sandwich_backward, a, offset_numbers(a), unread=("residual",)),
        a,
        gradients=dict(x=Made.STORED, residual=Made.STORED, weight0=Made.SUMMED, weight1=Made.SUMMED),
        work=Work.BRANCH,
        constants=_constants(a),
        pipelined=Pipelined(reloaded=(a.weight0, a.weight1)),
        norms=2,
    )
