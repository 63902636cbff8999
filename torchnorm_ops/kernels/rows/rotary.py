"""RMS norm of queries or keys, followed by a rotary embedding.

A token has HEADS heads of HEAD columns. A row is one head, or all of a token's. The tokens come in runs,
such as a batch's sequences, and `run` is their length. A table that they share has a stride of 0 for them.
"""

from typing import Any

import triton
import triton.language as tl

from ...meta import rotary as meta
from ...meta.common import Launch
from ..common.tile import rounded, row_stride, tile_columns, tile_rows, trim
from ..runtime.overlap import let_next_kernel_start
from .rotary_pairs import load_pairs, load_table, quarter_turn, side_of_pairs, store_pairs
from .rotary_tables import with_table_gradients
from .shared.forward_loop import normalize_rows
from .shared.inputs import EPS, Numbers, match_inputs, offset_numbers
from .shared.launch import Made, Pipelined, prepare_row_backward, prepare_row_forward, rounding_to
from .shared.standardize import gradient_sums, restandardize, standardize_grad
from .shared.wide import in_pass_order, own_chunk
from .tiling.work import Work


@triton.jit
def place_of(row, run, HEADS: tl.constexpr, HEAD: tl.constexpr, WIDTH: tl.constexpr):
    """Each row's first head, its token, that token's run, and its index in the run."""
    ROWS_A_TOKEN: tl.constexpr = HEADS * HEAD // WIDTH
    token, run = row // ROWS_A_TOKEN, tl.maximum(run, 1)
    return row % ROWS_A_TOKEN, token, token // run, token % run


@triton.jit
def token_starts(pointer, token_stride, run_stride, place):
    _, token, run, index = place
    return pointer + (token * token_stride if run_stride is None else run * run_stride + index * token_stride)


@triton.jit
def row_starts(pointer, gap, token_stride, run_stride, place, HEADS: tl.constexpr, HEAD: tl.constexpr):
    pointer = token_starts(pointer, HEADS * HEAD if token_stride is None else token_stride, run_stride, place)
    return pointer + place[0] * row_stride(HEAD, gap)


@triton.jit
def load_head_weight(
    weight_ptr,
    weight_offset,
    row,
    left,
    right,
    INTERLEAVED: tl.constexpr,
    WEIGHT_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """WEIGHT_HEADS is 1 if all heads share it."""
    if weight_ptr is None:
        weight = 1.0
    else:
        first_head = (row * (WIDTH // HEAD) % WEIGHT_HEADS).to(tl.int32)
        weight = load_pairs(
            weight_ptr + first_head * HEAD, HEAD if WEIGHT_HEADS > 1 else 0, True, left, right, INTERLEAVED
        )
        if weight_offset is not None:
            weight += tl.cast(weight_offset, tl.float32)
    return weight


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
    weight_ptr,
    weight_offset,
    INTERLEAVED: tl.constexpr,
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
    cos = load_pairs(cos_rows_ptr, None, tile.row_mask, left, right, INTERLEAVED)
    sin = load_pairs(sin_rows_ptr, None, tile.row_mask, left, right, INTERLEAVED)
    weight = load_head_weight(
        weight_ptr, weight_offset, tile.row, left, right, INTERLEAVED, WEIGHT_HEADS, HEAD, WIDTH
    )
    normed = rounded(xhat, ROUND_TO) * weight
    y = normed * cos + quarter_turn(normed) * sin
    if ROTATED < HEAD:
        y = tl.where(rotates, y, normed)
    store_pairs(y_ptr, tile.row, tile.row_mask, left, right, y, INTERLEAVED, HEAD, WIDTH)


@triton.jit(do_not_specialize=["rows", "run"])
def rotary_forward(
    x_ptr,
    cos_ptr,
    sin_ptr,
    weight_ptr,
    y_ptr,
    stats_ptr,
    rows,
    run,
    x_gap,
    x_2d_stride,
    x_3d_stride,
    cos_gap,
    cos_2d_stride,
    sin_gap,
    sin_2d_stride,
    eps,
    weight_offset,
    INTERLEAVED: tl.constexpr,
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
    place = place_of(row, run, HEADS, HEAD, WIDTH)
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
            token_starts(cos_ptr, row_stride(ROTATED, cos_gap), cos_2d_stride, place),
            token_starts(sin_ptr, row_stride(ROTATED, sin_gap), sin_2d_stride, place),
            weight_ptr,
            weight_offset,
            INTERLEAVED,
            ROUND_TO,
            WEIGHT_HEADS,
            HEAD,
            ROTATED,
            WIDTH,
        ),
        row=row,
        row_mask=row < rows,
        eps=eps,
        stats_ptr=stats_ptr,
        CENTER=False,
        WIDTH=WIDTH,
        BLOCK=BLOCK,
    )


@triton.jit(do_not_specialize=["rows", "run"])
def rotary_backward(
    x_ptr,
    dy_ptr,
    cos_ptr,
    sin_ptr,
    weight_ptr,
    stats_ptr,
    dx_ptr,
    dweight_ptr,
    sums_out_ptr,
    sums_in_ptr,
    rows,
    run,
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
    weight_offset,
    PIPELINE_TABLES: tl.constexpr,
    PERIOD: tl.constexpr,
    INTERLEAVED: tl.constexpr,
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
    weight = load_head_weight(
        weight_ptr, weight_offset, first_rows, left, right, INTERLEAVED, WEIGHT_HEADS, HEAD, WIDTH
    )
    dweight, tiles = tl.zeros((ROWS, BLOCK), tl.float32), tl.cdiv(rows, ROWS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        row = tile_rows(in_pass_order(tile, tiles, sums_out_ptr), ROWS)
        row_mask, place = row < rows, place_of(row, run, HEADS, HEAD, WIDTH)
        x_rows_ptr = row_starts(x_ptr, x_gap, x_2d_stride, x_3d_stride, place, HEADS, HEAD)
        dy_rows_ptr = row_starts(dy_ptr, dy_gap, dy_2d_stride, dy_3d_stride, place, HEADS, HEAD)
        cos_rows_ptr = token_starts(cos_ptr, row_stride(ROTATED, cos_gap), cos_2d_stride, place)
        sin_rows_ptr = token_starts(sin_ptr, row_stride(ROTATED, sin_gap), sin_2d_stride, place)
        x = load_pairs(x_rows_ptr, row_stride(HEAD, x_gap), row_mask, left, right, INTERLEAVED)
        dy = load_pairs(dy_rows_ptr, row_stride(HEAD, dy_gap), row_mask, left, right, INTERLEAVED)
        cos, sin = tl.zeros_like(x), tl.zeros_like(x)
        if PIPELINE_TABLES or run > 0:  # always true, but Triton pipelines no load inside a branch
            cos = load_table(cos_rows_ptr, row_mask, left, right, INTERLEAVED, PERIOD)
            sin = load_table(sin_rows_ptr, row_mask, left, right, INTERLEAVED, PERIOD)
        if RELOAD:
            weight = load_head_weight(
                weight_ptr, weight_offset, first_rows, left, right, INTERLEAVED, WEIGHT_HEADS, HEAD, WIDTH
            )
        dnormed = dy * cos - quarter_turn(dy * sin)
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


_TABLES = ("cos", "sin")
_SIZES: Numbers = dict(run=lambda a: a.x.shape[-3] if a.x.dim() > 2 else 1)


def _weight_heads(a: meta.Forward) -> int:
    return 1 if a.weight is None or a.weight.dim() == 1 else int(a.x.shape[-2])


def _period(a: meta.Forward) -> int | None:
    """The head size, if the tables repeat with it along every tile."""
    heads, size = map(int, a.x.shape[-2:])
    return size if a.across_heads and heads > 1 and a.cos.shape[-1] == size and 256 % size == 0 else None


def _constants(a: meta.Forward) -> dict[str, Any]:
    return dict(
        INTERLEAVED=a.interleaved,
        ROUND_TO=rounding_to(a.x.dtype, wanted=a.round_before_weight),
        WEIGHT_HEADS=_weight_heads(a),
        HEADS=int(a.x.shape[-2]),
        HEAD=int(a.x.shape[-1]),
        ROTATED=int(a.cos.shape[-1]),
    )


def prepare_forward(a: meta.Forward) -> Launch:
    inputs = match_inputs(rotary_forward, a, _SIZES | offset_numbers(a) | EPS, cached=_TABLES)
    return prepare_row_forward(
        rotary_forward,
        inputs,
        meta.Results,
        work=Work.ROTARY,
        constants=_constants(a),
        width=int(meta.row_width(a)),
    )


def prepare_backward(a: meta.Backward) -> Launch:
    # The pipeline copies 16 bytes at a time, past the L1 cache. If a table's dtype is wider than that of x, a
    # thread needs two copies, and each fetches the whole 32-byte sector. Done for each head, that is slow.
    pipelined = bool(_period(a)) or a.cos.element_size() <= a.x.element_size()
    launch = prepare_row_backward(
        rotary_backward,
        match_inputs(rotary_backward, a, _SIZES | offset_numbers(a), cached=_TABLES),
        a,
        gradients=dict(x=Made.STORED, weight=Made.SUMMED, cos=Made.ELSEWHERE, sin=Made.ELSEWHERE),
        work=Work.ROTARY,
        constants=dict(_constants(a), PIPELINE_TABLES=pipelined, PERIOD=_period(a)),
        pipelined=Pipelined(
            reloaded=(a.weight,),
            tables=(a.cos, a.sin) if pipelined else (),
            table_repeats=int(a.x.shape[-2]) if _period(a) else 1,
        ),
        heads=_weight_heads(a) if _weight_heads(a) > 1 and not a.across_heads else None,
        width=int(meta.row_width(a)),
    )
    return with_table_gradients(a, launch)
