"""A tile's indices, and moving it between memory and registers."""

import torch
import triton
import triton.language as tl

from ..runtime.triton_internals import INTERPRETED

RUNS_PTX = tl.constexpr(torch.version.hip is None and not INTERPRETED)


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
def widen(values):
    """To float32. Triton's own conversion takes up to twice the instructions for a pair of bfloat16."""
    if RUNS_PTX and values.dtype == tl.bfloat16 and values.shape[1] > 1:
        values = tl.inline_asm_elementwise(
            "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;",
            constraints="=&r,=r,r",
            args=[values],
            dtype=tl.float32,
            is_pure=True,
            pack=2,
        )
    return values.to(tl.float32)


@triton.jit
def rounded(values, DTYPE: tl.constexpr):
    """To the dtype that `rounding_to` has named, if any."""
    if DTYPE is not None:
        values = widen(values.to(tl.bfloat16 if DTYPE == "bfloat16" else tl.float16))
    return values


@triton.jit
def row_stride(WIDTH: tl.constexpr, gap):
    return WIDTH if gap is None else tl.cast(gap, tl.int64) + WIDTH


@triton.jit
def past_token_gaps(x_ptr, row, heads, x_gap, x_2d_stride, WIDTH: tl.constexpr):
    """In a view of a packed projection, another gap follows each token's heads."""
    if x_2d_stride is not None:
        token_gap = x_2d_stride - tl.cast(heads, tl.int64) * row_stride(WIDTH, x_gap)
        x_ptr += row // tl.maximum(heads, 1) * token_gap
    return x_ptr


@triton.jit
def load_packed(pointer, row, column, mask, WIDTH: tl.constexpr, gap=None, SHARED: tl.constexpr = False):
    """Elements of a matrix of that width, with a gap after each row, in their own dtype.

    A SHARED row is read by many programs, so the caches keep it while other rows stream past.
    """
    start = row * WIDTH if gap is None else row * WIDTH + row * gap
    return tl.load(pointer + start + column, mask, other=0.0, eviction_policy="evict_last" if SHARED else "")


@triton.jit
def load(pointer, row, column, mask, WIDTH: tl.constexpr, gap=None, SHARED: tl.constexpr = False):
    """Those elements in float32, or zeros if there is no matrix."""
    if pointer is None:
        values = tl.zeros(mask.shape, tl.float32)
    else:
        values = widen(load_packed(pointer, row, column, mask, WIDTH, gap, SHARED))
    return values


@triton.jit
def store(pointer, row, column, mask, WIDTH: tl.constexpr, values, gap=None):
    if pointer is not None:
        start = row * WIDTH if gap is None else row * WIDTH + row * gap
        tl.store(pointer + start + column, values.to(pointer.dtype.element_ty), mask)


@triton.jit
def load_parameter(pointer, index, mask, ABSENT: tl.constexpr, offset=None, SHARED: tl.constexpr = False):
    """A weight or a bias, which is ABSENT if there is none."""
    if pointer is None:
        values = tl.full(index.shape, ABSENT, tl.float32)
    else:
        values = load(pointer, 0, index, mask, 0, SHARED=SHARED)
        if offset is not None:
            values += tl.cast(offset, tl.float32)
    return values
