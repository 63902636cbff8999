"""Moving tiles of one head of one sequence in a jagged `[tokens, heads, size]` tensor."""

import triton
import triton.language as tl
from torch import Tensor


def as_heads(tensor: Tensor) -> tuple[Tensor, int, int]:
    """The tensor, copied if a head is not dense, its row stride, and the gap between its heads.

    The stride is compiled in, which saves a 64-bit register for every vector of a tile.
    """
    _, heads, size = tensor.shape
    if tensor.is_contiguous() or tensor.stride(2) != 1:
        return tensor.contiguous(), int(heads * size), 0
    return tensor, int(tensor.stride(0)), tensor.stride(1) - size


@triton.jit
def head_rows(pointer, start, head, gap, STRIDE: tl.constexpr, SIZE: tl.constexpr):
    """Points to one head of a sequence."""
    return pointer + start * STRIDE + head * (tl.cast(gap, tl.int64) + SIZE)


@triton.jit
def tile_of(rows, first, length, moved, ROWS: tl.constexpr, STRIDE: tl.constexpr, SIZE: tl.constexpr):
    """The pointers and the mask of a tile, as wide as a matrix product needs.

    Unless `moved` is None, that many of the sequence's first tokens count as coming after its last.
    """
    LANES: tl.constexpr = 16 if SIZE < 16 else triton.next_power_of_2(SIZE)
    row, lane = tl.arange(0, ROWS)[:, None], tl.arange(0, LANES)[None, :]
    place = first + row
    if moved is not None:
        row, place = tl.where(place < length, row, row - length), place - moved
    inside = place.to(tl.uint32) < length.to(tl.uint32)  # also false below zero
    pointers = rows + first.to(tl.int64) * STRIDE + (row.to(tl.int64) * STRIDE + lane)
    return pointers, inside & (lane < SIZE)


@triton.jit
def load_tile(rows, first, length, ROWS: tl.constexpr, STRIDE: tl.constexpr, SIZE: tl.constexpr, moved=None):
    """Zero outside the sequence, so that nothing of its neighbors, NaN included, gets in."""
    pointers, mask = tile_of(rows, first, length, moved, ROWS, STRIDE, SIZE)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def store_tile(rows, first, length, values, STRIDE: tl.constexpr, SIZE: tl.constexpr, moved=None):
    pointers, mask = tile_of(rows, first, length, moved, values.shape[0], STRIDE, SIZE)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


@triton.jit
def zero_tile(ROWS: tl.constexpr, SIZE: tl.constexpr):
    LANES: tl.constexpr = 16 if SIZE < 16 else triton.next_power_of_2(SIZE)
    return tl.zeros((ROWS, LANES), tl.float32)
