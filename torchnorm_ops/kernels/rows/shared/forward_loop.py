"""The forward pass of every row family. A family says only how to read a tile and how to write one."""

import triton
import triton.language as tl

from ...common.tile import tile_columns, widen
from .standardize import add_to_moments, statistics, store_statistics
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
    READ_AS: tl.constexpr = tl.float32,
    SAVED_AS: tl.constexpr = tl.float32,
):
    """For each tile of these rows:

    z, kept = READ(tile, *read_arguments)
    WRITE(tile, standardize(z), kept, *write_arguments)

    `kept` is whatever else WRITE needs of what READ loaded. No store's address may depend on it.

    READ_AS is a dtype that holds z exactly, and SAVED_AS the one to which z is rounded for backward.
    """
    # Rounding z can move its mean by more than its spread, so backward needs the rounded rows' statistics.
    ROUNDED: tl.constexpr = CENTER and SAVED_AS.primitive_bitwidth < 32
    # In float32, each chunk would add an error to a large mean.
    moments = (
        tl.zeros(row.shape, tl.float64 if WIDTH > BLOCK else tl.float32),
        tl.zeros(row.shape, tl.float32),
    )
    saved_moments = moments
    for step in range(forward_steps(WIDTH, BLOCK)):
        first, counts, writes = chunk_at(step, WIDTH, BLOCK)
        column = tile_columns(first, row.shape[0], BLOCK)
        mask = row_mask & (column < WIDTH)
        tile = tile_type()(row=row, row_mask=row_mask, first=first, column=column, mask=mask, writes=writes)
        z, kept = READ(tile, *read_arguments)
        if (
            BLOCK <= 512
        ):  # or ptxas moves a lone warp's loads down past the sums, and it waits for memory twice
            tl.debug_barrier()
        if counts:
            moments = add_to_moments(z, first, column, moments, READ_AS, CENTER, WIDTH)
            if ROUNDED:
                saved = widen(z.to(SAVED_AS))
                saved_moments = add_to_moments(saved, first, column, saved_moments, SAVED_AS, CENTER, WIDTH)
        if writes:
            mean, rstd = statistics(moments, eps, WIDTH)
            WRITE(tile, (z - mean if CENTER else z) * rstd, kept, *write_arguments)
    mean, rstd = statistics(saved_moments if ROUNDED else moments, eps, WIDTH)
    store_statistics(stats_ptr, row, row_mask, mean, rstd, CENTER)
