"""A rotary embedding alone. Its backward is the same kernel, with the rotation transposed.

With no sum over a head, a tile need not hold whole heads, padded to a power of two. Each of its rows is a
*piece* of a head: one 16-byte vector for each side of the pairs. The pieces follow each other across heads
and tokens, so a head of 80 columns leaves no more lanes idle than one of 128.
"""

import triton
import triton.language as tl

from ...meta.common import Empty, Launch
from ...meta.rope import Backward, Forward, Gradients, Results
from ..common.tile import tile_columns, tile_rows
from ..runtime.device import device_of
from ..runtime.launcher import Launcher, ceil_div
from .rotary_pairs import load_pairs, load_table, rotate, side_of_half_tables, side_of_pairs, store_pairs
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
from .shared.inputs import match_inputs

_WARPS = 4
_VECTORS_A_THREAD = 2


@triton.jit(do_not_specialize=["rows", "run", "table_rows", "positions_gap", "positions_2d_stride"])
def rotate_pieces(
    x_ptr,
    cos_ptr,
    sin_ptr,
    positions_ptr,
    y_ptr,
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
    armed,
    TRANSPOSED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HALF_TABLES: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    ROTATED: tl.constexpr,
    PIECES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """y = rotate(x), for that many rows of one head each."""
    PIECES_A_HEAD: tl.constexpr = (HEAD + BLOCK - 1) // BLOCK
    piece = tile_rows(tl.program_id(0), PIECES)
    row, first = piece // PIECES_A_HEAD, (piece % PIECES_A_HEAD).to(tl.int32) * BLOCK
    row_mask, place = row < rows, place_of(row, run, HEADS, HEAD, HEAD)
    left = side_of_pairs(first, False, INTERLEAVED, PIECES, BLOCK, HEAD, ROTATED, HEAD)
    right = side_of_pairs(first, True, INTERLEAVED, PIECES, BLOCK, HEAD, ROTATED, HEAD)
    half = (
        side_of_half_tables(first, INTERLEAVED, PIECES, BLOCK, HEAD, ROTATED, HEAD) if HALF_TABLES else None
    )
    x_rows_ptr = row_starts(x_ptr, x_gap, x_2d_stride, x_3d_stride, place, HEADS, HEAD)
    x = load_pairs(x_rows_ptr, 0, row_mask, left, right, INTERLEAVED)
    place, in_tables = place_in_tables(
        positions_ptr, positions_gap, positions_2d_stride, table_rows, place, row_mask
    )
    cos_rows_ptr = table_starts(cos_ptr, cos_gap, cos_2d_stride, place, HALF_TABLES, ROTATED)
    sin_rows_ptr = table_starts(sin_ptr, sin_gap, sin_2d_stride, place, HALF_TABLES, ROTATED)
    cos = load_table(cos_rows_ptr, in_tables, left, right, half, INTERLEAVED)
    sin = load_table(sin_rows_ptr, in_tables, left, right, half, INTERLEAVED)
    y = rotate(x, cos, sin, TRANSPOSED)
    if ROTATED < HEAD:
        y = tl.where(tile_columns(first, PIECES, BLOCK) < ROTATED, y, x)
    store_pairs(y_ptr, row, row_mask, left, right, y, INTERLEAVED, HEAD, HEAD)
    if not TRANSPOSED:
        check_positions(positions_ptr, in_tables, row_mask, armed)


def prepare_forward(a: Forward, transposed: bool = False) -> Launch:
    names, inputs_of, absent, _ = match_inputs(rotate_pieces, a, token_numbers(a), cached=LOOKED_UP)
    size, sides = int(a.x.shape[-1]), 1 if a.interleaved else 2
    block, pieces = sides * 16 // a.x.element_size(), 32 * _WARPS * _VECTORS_A_THREAD // sides
    tiling = dict(PIECES=pieces, BLOCK=block)
    launcher = Launcher(
        rotate_pieces,
        device_of(a.x),
        constants=dict(rotation_constants(a, a.x), **absent, **tiling, TRANSPOSED=transposed, armed=None),
        positional=(*names, "rows", "y_ptr"),
        warps=_WARPS,
        asserts=a.positions is not None and not transposed,
    )

    def launch(a: Forward, results: Results, empty: Empty) -> None:
        rows = a.x.numel() // size
        launcher.launch((ceil_div(rows * ceil_div(size, block), pieces), 1), *inputs_of(a), rows, results.y)

    return launch


def _on_dy(a: Backward) -> Forward:
    return Forward(a.dy, a.cos, a.sin, a.interleaved, a.half_tables, a.positions)


def prepare_backward(a: Backward) -> Launch:
    rotate_back, table_gradients = prepare_forward(_on_dy(a), transposed=True), prepare_table_gradients(a)

    def launch(a: Backward, grads: Gradients, empty: Empty) -> None:
        if grads.x is not None:
            rotate_back(_on_dy(a), Results(grads.x), empty)
        if table_gradients:
            table_gradients(a, grads, empty)

    return launch
