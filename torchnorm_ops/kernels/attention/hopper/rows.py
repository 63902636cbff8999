"""What a consumer loads and stores itself, because the copy engine cannot rotate or merge rows."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ..jagged import rows_type, tile_of
from ..overflow import is_finite
from .sums import cells_in


class Heads(NamedTuple):
    pointer: Any
    stride: Any
    head_stride: Any
    size: Any


class Tensors(NamedTuple):
    q: Any
    dout: Any
    out: Any
    dq: Any
    dk: Any
    dv: Any


@gluon.constexpr_function
def vector_layout(columns):
    """A thread has 16 bytes at a time, and a warp whole rows."""
    lanes = columns // 8
    return gl.BlockedLayout([1, 8], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def own_rows(tensor, item, first, COLUMNS: gl.constexpr):
    stride, head_stride = gl.cast(tensor.stride, gl.int64), gl.cast(tensor.head_stride, gl.int64)
    rows = rows_type()(tensor.pointer + item.start * stride + item.head * head_stride, stride)
    cells = cells_in(vector_layout(COLUMNS), COLUMNS)
    return tile_of(rows, first, item.length, item.rotation, cells, tensor.size)


@gluon.jit
def load_rows(tensor, item, first, COLUMNS: gl.constexpr):
    pointers, mask = own_rows(tensor, item, first, COLUMNS)
    return gl.load(pointers, mask, other=0.0)


@gluon.jit
def load_rotated(own, tensors, item, ROLE: gl.constexpr):
    """Fills the own tiles anew. Both loads start before either is awaited."""
    q = load_rows(tensors.q, item, own.first, own.qk.shape[1])
    if ROLE.sums_dscores:
        own.v.store(load_rows(tensors.dout, item, own.first, own.v.shape[1]))
    own.qk.store(q)
    fence_async_shared()


@gluon.jit
def in_vectors(values, tile):
    """Rounds the values and passes them through the tile, which regroups them for wide stores."""
    tile.store(values.to(tile.dtype))
    return tile.load(vector_layout(tile.shape[1]))


@gluon.jit
def store_result(values, tensor, item, first, is_retry):
    """A second attempt has shrunk every row, so it only replaces what the first left infinite or NaN."""
    pointers, mask = own_rows(tensor, item, first, values.shape[1])
    if is_retry:
        earlier = gl.load(pointers, mask)
        values = gl.where(is_finite(earlier), earlier, values)
    gl.store(pointers, values, mask)
