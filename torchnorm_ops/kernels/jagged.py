"""Finding and moving tiles of jagged `[tokens, heads, size]` tensors.

Sequence b's tiles take the slots from `seq_offsets[b] // BLOCK + b` on. That leaves room for them
all, and under one empty slot a sequence, so the grid follows from the tensors' shapes and owes
nothing to max_seq_len. The padding rows count as one more sequence.
"""

import triton
import triton.language as tl
from torch import Tensor


def slots(tokens: int, batch: int, block: int) -> int:
    return tokens // block + batch + 1


def as_heads(tensor: Tensor) -> tuple[Tensor, int, int]:
    """The tensor, copied if a head is not dense, and its gaps as in `launcher.as_rows`: row, then head."""
    _, heads, size = tensor.shape
    if tensor.is_contiguous() or tensor.stride(2) != 1:
        return tensor.contiguous(), 0, 0
    return tensor, tensor.stride(0) - heads * size, tensor.stride(1) - size


@triton.jit
def load_offset(offsets_ptr, sequence, batch, tokens):
    offset = tl.load(offsets_ptr + sequence, sequence <= batch, other=0).to(tl.int64)
    return tl.where(sequence <= batch, tl.minimum(tl.maximum(offset, 0), tokens), tokens)


@triton.jit
def sequence_extent(offsets_ptr, sequence, batch, tokens):
    """Its first row and its length, inside the tensor whatever the offsets hold."""
    start = load_offset(offsets_ptr, sequence, batch, tokens)
    return start, tl.maximum(load_offset(offsets_ptr, sequence + 1, batch, tokens) - start, 0).to(tl.int32)


@triton.jit
def find_tile(offsets_ptr, slot, batch, tokens, BLOCK: tl.constexpr):
    """A slot's sequence, that sequence's extent, and the tile's first index: negative if there is none."""
    low, high = tl.zeros((), tl.int32), tl.cast(batch, tl.int32)
    while low < high:
        middle = (low + high + 1) // 2
        reached = load_offset(offsets_ptr, middle, batch, tokens) // BLOCK + middle <= slot
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    start, length = sequence_extent(offsets_ptr, low, batch, tokens)
    tile = (slot - low - start // BLOCK).to(tl.int32)
    # Last tile first: under a causal mask it has the most to do.
    return low, start, length, tl.where(tile >= 0, (tl.cdiv(length, BLOCK) - 1 - tile) * BLOCK, -1)


@triton.jit
def head_rows(pointer, start, head, gap, head_gap, HEADS: tl.constexpr, SIZE: tl.constexpr):
    """One head of a sequence, as (pointer to its first element, row stride)."""
    stride = tl.cast(gap, tl.int64) + HEADS * SIZE
    return pointer + start * stride + head * (tl.cast(head_gap, tl.int64) + SIZE), stride


@triton.jit
def tile_of(rows, first, length, ROWS: tl.constexpr, SIZE: tl.constexpr):
    """The pointers and the mask of a tile, as wide as a matrix product needs."""
    LANES: tl.constexpr = 16 if SIZE < 16 else triton.next_power_of_2(SIZE)
    row, lane = tl.arange(0, ROWS)[:, None], tl.arange(0, LANES)[None, :]
    return rows[0] + first * rows[1] + (row * rows[1] + lane), (row < length - first) & (lane < SIZE)


@triton.jit
def load_tile(rows, first, length, ROWS: tl.constexpr, SIZE: tl.constexpr):
    """Zero past the sequence's end, so that nothing of its neighbor, NaN included, gets in."""
    pointers, mask = tile_of(rows, first, length, ROWS, SIZE)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def store_tile(rows, first, length, values, SIZE: tl.constexpr):
    pointers, mask = tile_of(rows, first, length, values.shape[0], SIZE)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


@triton.jit
def zero_tile(ROWS: tl.constexpr, SIZE: tl.constexpr):
    LANES: tl.constexpr = 16 if SIZE < 16 else triton.next_power_of_2(SIZE)
    return tl.zeros((ROWS, LANES), tl.float32)
