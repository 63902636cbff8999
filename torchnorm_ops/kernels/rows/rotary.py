"""RMS norm of queries or keys, followed by a rotary embedding. A row is one head, or all of a token's."""

from typing import Any

import triton
import triton.language as tl

from ...meta import rotary as meta
from ...meta.common import Empty, Launch
from ...meta.rope import rotated_columns
from ..common.tile import rounded, row_stride, tile_columns, tile_rows, trim
from ..runtime.overlap import let_next_kernel_start
from .rotary_pairs import (
    load_head_weight,
    load_pairs,
    load_table,
    rotate,
    side_of_half_tables,
    side_of_pairs,
    store_pairs,
)
from .rotary_tables import prepare_table_gradients
from .rotary_tokens import (
    LOOKED_UP,
    check_positions,
    place_in_tables,
    place_of,
    rotation_constants,
    row_starts,
    table_starts,
    token_numbers,
)
from .shared.forward_loop import normalize_rows
from .shared.inputs import EPS, match_inputs, offset_numbers
from .shared.launch import Made, Pipelined, prepare_row_backward, prepare_row_forward, rounding_to
from .shared.standardize import gradient_sums, restandardize, standardize_grad
from .shared.wide import in_pass_order, own_chunk
from .tiling.work import Work


@triton.jit
def read_heads(
    tile,
    x_rows_ptr,
    x_gap,
    INTERLEAVED: tl.constexpr,
    HEAD: tl.constexpr,
    ROTATED: tl.constexpr,
    WIDTH: tl.constexpr,
):
    ROWS: tl.constexpr = tile.column.shape[0]
    BLOCK: tl.constexpr = tile.column.shape[1]
    left = side_of_pairs(tile.first, False, INTERLEAVED, ROWS, BLOCK, HEAD, ROTATED, WIDTH)
    right = side_of_pairs(tile.first, True, INTERLEAVED, ROWS, BLOCK, HEAD, ROTATED, WIDTH)
    x = load_pairs(x_rows_ptr, row_stride(HEAD, x_gap), tile.row_mask, left, right, INTERLEAVED)
    return x, tile.column < WIDTH // HEAD * ROTATED


@triton.jit
def write_rotated(
    tile,
    xhat,
    rotates,
    y_ptr,
    cos_rows_ptr,
    sin_rows_ptr,
    in_tables,
    weight_ptr,
    weight_offset,
    INTERLEAVED: tl.constexpr,
    HALF_TABLES: tl.constexpr,
    ROUND_TO: tl.constexpr,
    WEIGHT_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    ROTATED: tl.constexpr,
    WIDTH: tl.constexpr,
):
    ROWS: tl.constexpr = xhat.shape[0]
    BLOCK: tl.constexpr = xhat.shape[1]
    left = side_of_pairs(tile.first, False, INTERLEAVED, ROWS, BLOCK, HEAD, ROTATED, WIDTH)
    right = side_of_pairs(tile.first, True, INTERLEAVED, ROWS, BLOCK, HEAD, ROTATED, WIDTH)
    half = (
        side_of_half_tables(tile.first, INTERLEAVED, ROWS, BLOCK, HEAD, ROTATED, WIDTH)
        if HALF_TABLES
        else None
    )
    cos = load_table(cos_rows_ptr, in_tables, left, right, half, INTERLEAVED)
    sin = load_table(sin_rows_ptr, in_tables, left, right, half, INTERLEAVED)
    weight = load_head_weight(
        weight_ptr, weight_offset, tile.row, left, right, INTERLEAVED, WEIGHT_HEADS, HEAD, WIDTH
    )
    normed = rounded(xhat, ROUND_TO) * weight
    y = rotate(normed, cos, sin, TRANSPOSED=False)
    if ROTATED < HEAD:
        y = tl.where(rotates, y, normed)
    store_pairs(y_ptr, tile.row, tile.row_mask, left, right, y, INTERLEAVED, HEAD, WIDTH)


@triton.jit(do_not_specialize=["rows", "run", "table_rows", "positions_gap", "positions_2d_stride"])
def rotary_forward(
    x_ptr,
    cos_ptr,
    sin_ptr,
    positions_ptr,
    weight_ptr,
    y_ptr,
    stats_ptr,
    rows,
    run,
    table_rows,
    x_gap,
    x_2d_stride,
    x_3d_stride,
    cos_gap,
    cos_2d_stride,
    sin_gap,
    sin_2d_stride,
    positions_gap,
    positions_2d_stride,
    eps,
    weight_offset,
    armed,
    INTERLEAVED: tl.constexpr,
    HALF_TABLES: tl.constexpr,
    ROUND_TO: tl.constexpr,
    WEIGHT_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    ROTATED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """With normed = xhat·weight, y = normed·cos + quarter_turn(normed)·sin where it rotates, else normed."""
    row = tile_rows(tl.program_id(0), ROWS)
    row_mask, place = row < rows, place_of(row, run, HEADS, HEAD, WIDTH)
    table_place, in_tables = place_in_tables(
        positions_ptr, positions_gap, positions_2d_stride, table_rows, place, row_mask
    )
    normalize_rows(
        READ=read_heads,
        read_arguments=(
            row_starts(x_ptr, x_gap, x_2d_stride, x_3d_stride, place, HEADS, HEAD),
            x_gap,
            INTERLEAVED,
            HEAD,
            ROTATED,
            WIDTH,
        ),
        WRITE=write_rotated,
        write_arguments=(
            y_ptr,
            table_starts(cos_ptr, cos_gap, cos_2d_stride, table_place, HALF_TABLES, ROTATED),
            table_starts(sin_ptr, sin_gap, sin_2d_stride, table_place, HALF_TABLES, ROTATED),
            in_tables,
            weight_ptr,
            weight_offset,
            INTERLEAVED,
            HALF_TABLES,
            ROUND_TO,
            WEIGHT_HEADS,
            HEAD,
            ROTATED,
            WIDTH,
        ),
        row=row,
        row_mask=row_mask,
        eps=eps,
        stats_ptr=stats_ptr,
        CENTER=False,
        WIDTH=WIDTH,
        BLOCK=BLOCK,
    )
    check_positions(positions_ptr, in_tables, row_mask, armed)


@triton.jit(do_not_specialize=["rows", "run", "table_rows", "positions_gap", "positions_2d_stride"])
def rotary_backward(
    x_ptr,
    dy_ptr,
    cos_ptr,
    sin_ptr,
    positions_ptr,
    weight_ptr,
    stats_ptr,
    dx_ptr,
    dweight_ptr,
    sums_out_ptr,
    sums_in_ptr,
    rows,
    run,
    table_rows,
    x_gap,
    x_2d_stride,
    x_3d_stride,
    dy_gap,
    dy_2d_stride,
    dy_3d_stride,
    cos_gap,
    cos_2d_stride,
    sin_gap,
    sin_2d_stride,
    positions_gap,
    positions_2d_stride,
    weight_offset,
    PIPELINE_TABLES: tl.constexpr,
    PERIOD: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HALF_TABLES: tl.constexpr,
    ROUND_TO: tl.constexpr,
    WEIGHT_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    ROTATED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REACH: tl.constexpr,
    STAGES: tl.constexpr,
    RELOAD: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """With dnormed = dy·cos − quarter_turn(dy·sin) where it rotates, else dy:

    dx = standardize_grad(dnormed·weight)        dweight = Σ dnormed·xhat
    """
    let_next_kernel_start(OVERLAP)
    first, first_rows = own_chunk(WIDTH, BLOCK), tile_rows(tl.program_id(0), ROWS)
    column = tile_columns(first, ROWS, BLOCK)
    left = side_of_pairs(first, False, INTERLEAVED, ROWS, BLOCK, HEAD, ROTATED, WIDTH)
    right = side_of_pairs(first, True, INTERLEAVED, ROWS, BLOCK, HEAD, ROTATED, WIDTH)
    half = side_of_half_tables(first, INTERLEAVED, ROWS, BLOCK, HEAD, ROTATED, WIDTH) if HALF_TABLES else None
    weight = load_head_weight(
        weight_ptr, weight_offset, first_rows, left, right, INTERLEAVED, WEIGHT_HEADS, HEAD, WIDTH
    )
    dweight, tiles = tl.zeros((ROWS, BLOCK), tl.float32), tl.cdiv(rows, ROWS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        row = tile_rows(in_pass_order(tile, tiles, sums_out_ptr), ROWS)
        row_mask, place = row < rows, place_of(row, run, HEADS, HEAD, WIDTH)
        x_rows_ptr = row_starts(x_ptr, x_gap, x_2d_stride, x_3d_stride, place, HEADS, HEAD)
        dy_rows_ptr = row_starts(dy_ptr, dy_gap, dy_2d_stride, dy_3d_stride, place, HEADS, HEAD)
        table_place, in_tables = place_in_tables(
            positions_ptr, positions_gap, positions_2d_stride, table_rows, place, row_mask
        )
        cos_rows_ptr = table_starts(cos_ptr, cos_gap, cos_2d_stride, table_place, HALF_TABLES, ROTATED)
        sin_rows_ptr = table_starts(sin_ptr, sin_gap, sin_2d_stride, table_place, HALF_TABLES, ROTATED)
        x = load_pairs(x_rows_ptr, row_stride(HEAD, x_gap), row_mask, left, right, INTERLEAVED)
        dy = load_pairs(dy_rows_ptr, row_stride(HEAD, dy_gap), row_mask, left, right, INTERLEAVED)
        cos, sin = tl.zeros_like(x), tl.zeros_like(x)
        if PIPELINE_TABLES or run > 0:  # always true, but Triton pipelines no load inside a branch
            cos = load_table(cos_rows_ptr, in_tables, left, right, half, INTERLEAVED, PERIOD)
            sin = load_table(sin_rows_ptr, in_tables, left, right, half, INTERLEAVED, PERIOD)
        if RELOAD:
            weight = load_head_weight(
                weight_ptr, weight_offset, first_rows, left, right, INTERLEAVED, WEIGHT_HEADS, HEAD, WIDTH
            )
        dnormed = rotate(dy, cos, sin, TRANSPOSED=True)
        if ROTATED < HEAD:
            dnormed = tl.where(column < WIDTH // HEAD * ROTATED, dnormed, dy)
        xhat, rstd = restandardize(x, row, row_mask, stats_ptr, False)
        dweight += dnormed * rounded(xhat, ROUND_TO)
        dxhat, xhat = trim(dnormed * weight, column, REACH), trim(xhat, column, REACH)
        sums = gradient_sums(dxhat, xhat, row, row_mask, sums_out_ptr, sums_in_ptr, False, WIDTH)
        dx = standardize_grad(dxhat, xhat, rstd, sums, False, WIDTH)
        store_pairs(dx_ptr, row, row_mask, left, right, dx, INTERLEAVED, HEAD, WIDTH)
    if WEIGHT_HEADS * HEAD <= WIDTH:  # the tile's rows share their weights
        first_rows, dweight = tile_rows(tl.program_id(0), 1), tl.sum(dweight, 0, keep_dims=True)
        left = side_of_pairs(first, False, INTERLEAVED, 1, BLOCK, HEAD, ROTATED, WIDTH)
        right = side_of_pairs(first, True, INTERLEAVED, 1, BLOCK, HEAD, ROTATED, WIDTH)
    store_pairs(dweight_ptr, first_rows, True, left, right, dweight, INTERLEAVED, HEAD, WIDTH)


def _period(a: meta.Forward) -> int | None:
    """The head size, if the tables repeat with it along every tile."""
    heads, size = map(int, a.x.shape[-2:])
    return size if a.across_heads and heads > 1 and rotated_columns(a) == size and 256 % size == 0 else None


def _constants(a: meta.Forward) -> dict[str, Any]:
    return dict(
        rotation_constants(a, a.x),
        ROUND_TO=rounding_to(a.x.dtype, wanted=a.round_before_weight),
        WEIGHT_HEADS=meta.weight_heads(a),
    )


def prepare_forward(a: meta.Forward) -> Launch:
    inputs = match_inputs(rotary_forward, a, token_numbers(a) | offset_numbers(a) | EPS, cached=LOOKED_UP)
    return prepare_row_forward(
        rotary_forward,
        inputs,
        meta.Results,
        work=Work.ROTARY,
        constants=dict(_constants(a), armed=None),
        width=int(meta.row_width(a)),
        asserts=a.positions is not None,
    )


def prepare_backward(a: meta.Backward) -> Launch:
    # The pipeline copies 16 bytes at a time, past the L1 cache. If a table's dtype is wider than that of x, a
    # thread needs two copies, and each fetches the whole 32-byte sector. Done for each head, that is slow.
    pipelined = bool(_period(a)) or a.cos.element_size() <= a.x.element_size()
    other_gradients = prepare_row_backward(
        rotary_backward,
        match_inputs(rotary_backward, a, token_numbers(a) | offset_numbers(a), cached=LOOKED_UP),
        a,
        gradients=dict(x=Made.STORED, weight=Made.SUMMED, cos=Made.ELSEWHERE, sin=Made.ELSEWHERE),
        work=Work.ROTARY,
        constants=dict(_constants(a), PIPELINE_TABLES=pipelined, PERIOD=_period(a)),
        pipelined=Pipelined(
            reloaded=(a.weight,),
            tables=(a.cos, a.sin) if pipelined else (),
            table_repeats=int(a.x.shape[-2]) if _period(a) else 1,
        ),
        heads=meta.weight_heads(a) if meta.weight_heads(a) > 1 and not a.across_heads else None,
        width=int(meta.row_width(a)),
    )
    if (table_gradients := prepare_table_gradients(a)) is None:
        return other_gradients

    def launch(a: meta.Backward, grads: meta.Gradients, empty: Empty) -> None:
        other_gradients(a, grads, empty)
        table_gradients(a, grads, empty)

    return launch
