"""What a consumer loads and stores itself, because the copy engine cannot rotate or merge rows."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ..tile.jagged import rows_type, tile_of
from ..tile.overflow import is_finite
from ..tile.projection import first_column, load_before_silu, projected_width, store_sums, through_silu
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
    projection: Any


@gluon.constexpr_function
def vector_layout(columns, whole_columns):
    """A thread has 16 bytes at a time. A warp has whole rows, or whole columns if it is to sum them."""
    warps = [1, 4] if whole_columns else [4, 1]
    lanes = columns // 8 // warps[1]
    return gl.BlockedLayout([1, 8], [32 // lanes, lanes], warps, [1, 0])


@gluon.jit
def own_rows(tensor, item, first, cells):
    stride, head_stride = gl.cast(tensor.stride, gl.int64), gl.cast(tensor.head_stride, gl.int64)
    rows = rows_type()(tensor.pointer + item.start * stride + item.head * head_stride, stride)
    return tile_of(rows, first, item.length, item.rotation, cells, tensor.size)


@gluon.jit
def load_rows(tensor, item, first, COLUMNS: gl.constexpr):
    pointers, mask = own_rows(tensor, item, first, cells_in(vector_layout(COLUMNS, False), COLUMNS))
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
def in_vectors(values, tile, projection):
    """Rounds the values and passes them through the tile, which regroups them for wide stores."""
    tile.store(values.to(tile.dtype))
    return tile.load(vector_layout(tile.shape[1], projection.partials_ptr is not None))


@gluon.jit
def store_result(
    values, tensor, projection, item, first, is_retry, PART: gl.constexpr, SETTING: gl.constexpr
):
    """A second attempt has shrunk every row, so it only replaces what the first left infinite or NaN."""
    LAYOUT: gl.constexpr = values.type.layout
    cells = cells_in(LAYOUT, values.shape[1])
    pointers, mask = own_rows(tensor, item, first, cells)
    column = first_column(item.head, PART, SETTING.heads, SETTING.qk_size, SETTING.v_size, SETTING.last_rows)
    if projection.before_silu_ptr is not None:
        before_silu = load_before_silu(
            projection, item.start, column, first, item.length, item.rotation, cells, tensor.size
        )
        values = through_silu(values, before_silu)
    if is_retry:
        earlier = gl.load(pointers, mask)
        values = gl.where(is_finite(earlier), earlier, values)
    gl.store(pointers, values, mask)
    if projection.partials_ptr is not None:
        tile = item.slot * SETTING.groups + (first - item.first) // values.shape[0]
        WIDTH: gl.constexpr = projected_width(
            SETTING.heads, SETTING.qk_size, SETTING.v_size, SETTING.last_rows
        )
        store_sums(projection.partials_ptr + tile * WIDTH + column, values, mask, cells, tensor.size)
