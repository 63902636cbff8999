"""The forward pass of every row family. A family says only how to read a tile and how to write one."""

import triton
import triton.language as tl

from .standardize import add_to_moments, standardize
from .tile import tile_columns
from .wide import chunk_at, forward_steps


@triton.constexpr_function
def tile_type():
    """`first` is the first column. `writes` is false on a wide row's way out, when nothing may be stored."""
    from collections import namedtuple

    return namedtuple("Tile", "row row_mask first column mask writes")


@triton.jit
def normalize_rows(
    READ: tl.constexpr,
    read_arguments,
    WRITE: tl.constexpr,
    write_arguments,
    row,
    row_mask,
    eps,
    stats_ptr,
    CENTER: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """For each tile of these rows:

    z, kept = READ(tile, *read_arguments)
    WRITE(tile, standardize(z), kept, *write_arguments)

    `kept` is whatever else WRITE needs of what READ loaded. No store's address may depend on it.
    """
    # In float32, each chunk would add an error to a large mean.
    mean = tl.zeros(row.shape, tl.float64 if WIDTH > BLOCK else tl.float32)
    squares = tl.zeros(row.shape, tl.float32)
    for step in range(forward_steps(WIDTH, BLOCK)):
        first, counts, writes = chunk_at(step, WIDTH, BLOCK)
        column = tile_columns(first, row.shape[0], BLOCK)
        mask = row_mask & (column < WIDTH)
        tile = tile_type()(row=row, row_mask=row_mask, first=first, column=column, mask=mask, writes=writes)
        z, kept = READ(tile, *read_arguments)
        if counts:
            mean, squares = add_to_moments(z, first, mean, squares, CENTER, WIDTH)
        if writes:
            xhat = standardize(z, row, row_mask, mean, squares, eps, stats_ptr, CENTER, WIDTH)
            WRITE(tile, xhat, kept, *write_arguments)
