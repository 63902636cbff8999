"""A parameter's gradient: each program's partial sum, for `common/add_up.py` to total."""

import triton
import triton.language as tl

from ...common.tile import store, tile_columns, tile_rows, trim
from .wide import own_chunk


@triton.jit
def store_partial(pointer, sums, WIDTH: tl.constexpr):
    """Add up this program's tile of sums, and store them as its row of partial sums."""
    first = own_chunk(WIDTH, sums.shape[1])
    sums = trim(sums, tile_columns(first, sums.shape[0], sums.shape[1]), WIDTH)
    column = tile_columns(first, 1, sums.shape[1])
    row = tl.program_id(0).to(tl.int64)
    store(pointer, row, column, column < WIDTH, WIDTH, tl.sum(sums, 0, keep_dims=True))


@triton.jit
def store_partial_by_head(pointer, sums, BY_HEAD: tl.constexpr, WIDTH: tl.constexpr):
    """If a tile's rows are of different heads, each is stored."""
    if BY_HEAD:
        column = tile_columns(own_chunk(WIDTH, sums.shape[1]), sums.shape[0], sums.shape[1])
        store(pointer, tile_rows(tl.program_id(0), sums.shape[0]), column, column < WIDTH, WIDTH, sums)
    else:
        store_partial(pointer, sums, WIDTH)
