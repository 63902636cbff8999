"""Copying tiles of one head of one sequence to shared memory with the copy engine (TMA).

The engine fills in zeros past a descriptor's bounds. To make that the sequence's end, a descriptor claims FAR
rows, and two more dimensions slide their end to any token. The first of those steps back by FAR rows, as
addresses wrap at 64 bits. The idea is that of `triton.tools.ragged_tma`.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...gluon.tma import Descriptor, async_load
from .setting import ROWS

_FAR = 2**30
_WRAP = 2**34  # FAR times this is a multiple of 2**64
_ANY = 0x7FFF0000  # the most that a dimension can claim
_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=5)

FAR = gl.constexpr(_FAR)
HEAD, TOKEN = gl.constexpr(2), gl.constexpr(3)  # a descriptor's dimensions


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """A dimension of size 1 may claim any stride."""
    _, heads, size = tensor.shape
    return (heads * size, size, 1) if tensor.is_contiguous() else tensor.stride()


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its heads are not dense rows that start at multiples of 16 bytes."""
    stride, head_stride, step = _strides(tensor)
    if step == 1 and (stride | head_stride) % 8 == 0 and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def describe(tensor: Tensor, columns: int) -> Descriptor:
    (_, heads, size), (stride, head_stride, _) = tensor.shape, _strides(tensor)
    return Descriptor(
        base=tensor,
        shape=[_ANY, _ANY, heads, _FAR, size],
        strides=[_WRAP - stride, stride, head_stride, stride, 1],
        block_shape=[1, 1, 1, ROWS, columns],
        layout=_LAYOUT,
    )


@gluon.jit
def stride_in(descriptor, DIMENSION: gl.constexpr):
    """The rounding only tells the compiler that it is aligned."""
    return descriptor.strides[DIMENSION] // 8 * 8


@gluon.jit
def allocate_tiles(descriptor, COUNT: gl.constexpr):
    SHAPE: gl.constexpr = [COUNT, 1, 1, 1, descriptor.block_shape[3], descriptor.block_shape[4]]
    return gl.allocate_shared_memory(descriptor.dtype, SHAPE, descriptor.layout)


@gluon.jit
def matrix(tiles, index):
    return tiles.index(index).reshape([tiles.shape[4], tiles.shape[5]])


@gluon.jit
def copy_tile(descriptor, start, item, first, barrier, tile):
    """`start` is the row of index 0. `first` must have a row: nothing bounds a sequence on that side."""
    where = [FAR, start + item.length, item.head, FAR - item.length + first, 0]
    async_load(descriptor, where, barrier, tile)
