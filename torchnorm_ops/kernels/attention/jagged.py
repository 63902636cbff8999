"""Moving tiles of one head of one sequence in a jagged `[tokens, heads, size]` tensor."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Heads(NamedTuple):
    tensor: Tensor | None = None
    stride: int | None = None  # between tokens; compiled in, which saves a 64-bit register for every vector
    gap: int | None = None  # after each head


def as_heads(tensor: Tensor | None) -> Heads:
    """The tensor is copied if a head is not dense."""
    if tensor is None:
        return Heads()
    _, heads, size = tensor.shape
    if tensor.is_contiguous() or tensor.stride(2) != 1:
        return Heads(tensor.contiguous(), stride=int(heads * size), gap=0)
    return Heads(tensor, stride=int(tensor.stride(0)), gap=tensor.stride(1) - size)


@triton.jit
def head_rows(pointer, start, head, gap, STRIDE: tl.constexpr, SIZE: tl.constexpr):
    """Points to one head of a sequence."""
    return pointer + start * STRIDE + head * (tl.cast(gap, tl.int64) + SIZE)


@triton.jit
def tile_of(rows, first, length, rotation, ROWS: tl.constexpr, STRIDE: tl.constexpr, SIZE: tl.constexpr):
    """The pointers and the mask of a tile, as wide as a matrix product needs.

    Unless `rotation` is None, that many of the sequence's first tokens count as coming after its last.
    """
    COLUMNS: tl.constexpr = 16 if SIZE < 16 else triton.next_power_of_2(SIZE)
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    place = first + row
    if rotation is not None:
        row, place = tl.where(place < length, row, row - length), place - rotation
    inside = place.to(tl.uint32) < length.to(tl.uint32)  # also false below zero
    pointers = rows + first.to(tl.int64) * STRIDE + (row.to(tl.int64) * STRIDE + column)
    return pointers, inside & (column < SIZE)


@triton.jit
def load_tile(
    rows, first, length, ROWS: tl.constexpr, STRIDE: tl.constexpr, SIZE: tl.constexpr, rotation=None
):
    """Zero outside the sequence, so that nothing of its neighbors, NaN included, gets in."""
    pointers, mask = tile_of(rows, first, length, rotation, ROWS, STRIDE, SIZE)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def store_tile(rows, first, length, values, STRIDE: tl.constexpr, SIZE: tl.constexpr, rotation=None):
    pointers, mask = tile_of(rows, first, length, rotation, values.shape[0], STRIDE, SIZE)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


@triton.jit
def zero_tile(ROWS: tl.constexpr, SIZE: tl.constexpr):
    COLUMNS: tl.constexpr = 16 if SIZE < 16 else triton.next_power_of_2(SIZE)
    return tl.zeros((ROWS, COLUMNS), tl.float32)
