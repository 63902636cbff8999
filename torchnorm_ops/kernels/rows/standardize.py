"""xhat = (z − mean)·rstd, where rstd = 1 / sqrt(variance + eps). Unless CENTER, the mean counts as 0."""

import triton
import triton.language as tl

from .tile import row_sum, tile_columns, trim
from .wide import load_row_sums, merge_chunk, store_chunk_sums


@triton.jit
def divide(total, count):
    """With the remainder put back: Triton's `/` is approximate, which would show in a large mean."""
    count = tl.cast(count, tl.float32)
    quotient = total * (1.0 / count)
    return quotient + (total - quotient * count) * (1.0 / count)


@triton.jit
def add_to_moments(z, first, mean, squares, CENTER: tl.constexpr, WIDTH: tl.constexpr):
    """Each row's mean, and its sum of squares about that, up to the end of this tile."""
    BLOCK: tl.constexpr = z.shape[1]
    columns = tl.minimum(WIDTH - first, BLOCK)
    tile_mean = divide(row_sum(z), columns) if CENTER else tl.zeros(mean.shape, tl.float32)
    deviation = trim(z - tile_mean, tile_columns(first, z.shape[0], BLOCK), WIDTH)
    if WIDTH > BLOCK:
        share = divide(columns, first + columns)
        mean, squares = merge_chunk(mean, squares, first, tile_mean, deviation, columns, share, CENTER)
    else:
        mean, squares = tile_mean, row_sum(deviation * deviation)
    return mean, squares


@triton.jit
def standardize(z, row, row_mask, mean, squares, eps, stats_ptr, CENTER: tl.constexpr, WIDTH: tl.constexpr):
    """Returns xhat, which is not zero on the overhang, and stores each row's statistics."""
    mean = mean.to(tl.float32)
    rstd = tl.rsqrt(squares * (1.0 / WIDTH) + tl.cast(eps, tl.float32))
    tl.store(stats_ptr + row * (2 if CENTER else 1), rstd, row_mask)
    if CENTER:
        tl.store(stats_ptr + row * 2 + 1, mean, row_mask)
        z -= mean
    return z * rstd


@triton.jit
def restandardize(z, row, row_mask, stats_ptr, CENTER: tl.constexpr):
    """Returns xhat and rstd, from the saved statistics."""
    rstd = tl.load(stats_ptr + row * (2 if CENTER else 1), row_mask, other=0.0)
    if CENTER:
        z -= tl.load(stats_ptr + row * 2 + 1, row_mask, other=0.0)
    return z * rstd, rstd


@triton.jit
def standardize_grad(
    dxhat,
    xhat,
    rstd,
    row,
    row_mask,
    column,
    sums_out_ptr,
    sums_in_ptr,
    CENTER: tl.constexpr,
    WIDTH: tl.constexpr,
    plus=None,
):
    """dz = rstd·(dxhat − xhat·mean(dxhat·xhat) − mean(dxhat)) + plus, the last mean only if CENTER.

    Adding `plus` here frees its registers before the sums.
    """
    dxhat, xhat = trim(dxhat, column, WIDTH), trim(xhat, column, WIDTH)
    direct = dxhat * rstd if plus is None else dxhat * rstd + trim(plus, column, WIDTH)
    if sums_in_ptr is None:
        if CENTER:  # in one reduction, whose latency every row of a program's loop pays
            along_xhat, along_ones = row_sum(tl.join(dxhat * xhat, dxhat)).split()
        else:
            along_xhat, along_ones = row_sum(dxhat * xhat), tl.zeros(row.shape, tl.float32)
        store_chunk_sums(sums_out_ptr, row, row_mask, along_xhat, along_ones)
    else:
        along_xhat, along_ones = load_row_sums(sums_in_ptr, row, row_mask, WIDTH, xhat.shape[1])
    factor = rstd * (-1.0 / WIDTH)
    return direct + (xhat * (along_xhat * factor) + along_ones * factor)
