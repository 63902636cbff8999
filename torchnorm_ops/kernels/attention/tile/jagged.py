"""Moving tiles of one head of one sequence in a jagged `[tokens, heads, size]` tensor."""

import triton
import triton.language as tl


@triton.constexpr_function
def rows_type():
    """One head of a sequence: where it starts, and the stride between its tokens."""
    from collections import namedtuple

    return namedtuple("Rows", "pointer stride")


@triton.jit
def head_rows(pointer, start, head, gap, stride, STRIDE: tl.constexpr, SIZE: tl.constexpr):
    """`strides.py` describes the gap and the two strides."""
    between = tl.cast(STRIDE if stride is None else stride, tl.int64)
    return rows_type()(pointer + start * between + head * (tl.cast(gap, tl.int64) + SIZE), between)


@triton.constexpr_function
def padded(size):
    """The width that a matrix product needs."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def cells_of(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Each element's row and column in a tile. Gluon makes its own, with a layout."""
    return tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]


@triton.jit
def tile_of(rows, first, length, rotation, cells, SIZE: tl.constexpr):
    """The pointers and the mask of a tile.

    Unless `rotation` is None, that many of the sequence's first tokens count as coming after its last.
    """
    row, column = cells
    place = first + row
    if rotation is not None:
        row, place = tl.where(place < length, row, row - length), place - rotation
    inside = place.to(tl.uint32) < length.to(tl.uint32)  # also false below zero
    pointers = rows.pointer + first.to(tl.int64) * rows.stride + (row.to(tl.int64) * rows.stride + column)
    return pointers, inside & (column < SIZE)


@triton.jit
def load_tile(
    rows, first, length, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SIZE: tl.constexpr, rotation=None
):
    """Zero outside the sequence, so that nothing of its neighbors, NaN included, gets in."""
    pointers, mask = tile_of(rows, first, length, rotation, cells_of(ROWS, COLUMNS), SIZE)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def store_tile(rows, first, length, values, SIZE: tl.constexpr, rotation=None):
    pointers, mask = tile_of(rows, first, length, rotation, cells_of(values.shape[0], values.shape[1]), SIZE)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)
