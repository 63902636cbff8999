"""A tile's indices, and moving it between memory and registers."""

import triton
import triton.language as tl


@triton.jit
def tile_rows(tile, ROWS: tl.constexpr):
    return tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def tile_columns(first, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """As tall as the tile: a parameter loaded as a single row gets a layout that costs conversions."""
    return tl.broadcast_to(first + tl.arange(0, BLOCK)[None, :], (ROWS, BLOCK))


@triton.jit
def trim(values, column, WIDTH: tl.constexpr):
    """Zero the overhang. That also spares the arithmetic of any vector that overhangs entirely."""
    return tl.where(column < WIDTH, values, 0.0)


@triton.jit
def row_sum(values):
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def load(pointer, row, column, mask, WIDTH: tl.constexpr, gap=0):
    """Elements of a matrix of that width, with a gap after each row. Zeros if there is none."""
    if pointer is None:
        values = tl.zeros(mask.shape, tl.float32)
    else:
        values = tl.load(pointer + (row * WIDTH + row * gap) + column, mask, other=0.0).to(tl.float32)
    return values


@triton.jit
def store(pointer, row, column, mask, WIDTH: tl.constexpr, values):
    if pointer is not None:
        tl.store(pointer + row * WIDTH + column, values.to(pointer.dtype.element_ty), mask)


@triton.jit
def load_parameter(pointer, index, mask, ABSENT: tl.constexpr, offset=None):
    """A weight or a bias, which is ABSENT if there is none."""
    if pointer is None:
        values = tl.full(index.shape, ABSENT, tl.float32)
    else:
        values = tl.load(pointer + index, mask, other=0.0).to(tl.float32)
        if offset is not None:
            values += tl.cast(offset, tl.float32)
    return values
