"""xhat = (z − mean)·rstd, where rstd = 1 / sqrt(variance + eps). Unless CENTER, the mean counts as 0."""

import triton
import triton.language as tl

from ...common.tile import row_sum, trim
from .wide import load_row_sums, store_chunk_sums


@triton.jit
def divide(total, count):
    """With the remainder put back: Triton's `/` is approximate, which would show in a large mean."""
    count = tl.cast(count, tl.float32)
    quotient = total * (1.0 / count)
    return quotient + (total - quotient * count) * (1.0 / count)


@triton.jit
def moments_about(rough, z, column, columns, DTYPE: tl.constexpr, WIDTH: tl.constexpr):
    """The error of a tile's rough mean, and its sum of squares about the true one."""
    deviation = trim(z - rough, column, WIDTH)
    if z.shape[1] << DTYPE.fp_mantissa_width <= 2**23:  # equal values add up exactly in float32
        squares, error = row_sum(deviation * deviation), -0.0
    else:  # the deviations add up to the rough mean's error, which would otherwise be normalized too
        squares, residue = row_sum(tl.join(deviation * deviation, deviation)).split()
        error = divide(residue, columns)
        squares = tl.abs(squares - residue * error)
    return error, squares


@triton.jit
def add_to_moments(z, first, column, moments, DTYPE: tl.constexpr, CENTER: tl.constexpr, WIDTH: tl.constexpr):
    """Each row's mean, and its sum of squares about that, up to this tile's end. DTYPE holds z exactly."""
    BLOCK: tl.constexpr = z.shape[1]
    mean, squares = moments
    columns = tl.minimum(WIDTH - first, BLOCK)
    if CENTER:
        rough = divide(row_sum(z), columns)
        error, tile_squares = moments_about(rough, z, column, columns, DTYPE, WIDTH)
        if WIDTH > BLOCK:  # by the formula of Chan, Golub and LeVeque
            distance = (rough - mean + error).to(tl.float32)
            share = divide(columns, first + columns)
            mean += (rough - mean + error) * share
            squares += tile_squares + distance * first * distance * share
        else:
            mean, squares = rough + error, tile_squares
    else:
        z = trim(z, column, WIDTH)
        squares += row_sum(z * z)
    return mean, squares


@triton.jit
def statistics(moments, eps, WIDTH: tl.constexpr):
    """Each row's mean and rstd."""
    mean, squares = moments
    return mean.to(tl.float32), tl.rsqrt(squares * (1.0 / WIDTH) + tl.cast(eps, tl.float32))


@triton.jit
def store_statistics(stats_ptr, row, row_mask, mean, rstd, CENTER: tl.constexpr):
    tl.store(stats_ptr + row * (2 if CENTER else 1), rstd, row_mask)
    if CENTER:
        tl.store(stats_ptr + row * 2 + 1, mean, row_mask)


@triton.jit
def restandardize(z, row, row_mask, stats_ptr, CENTER: tl.constexpr):
    """Returns xhat and rstd, from the saved statistics."""
    rstd = tl.load(stats_ptr + row * (2 if CENTER else 1), row_mask, other=0.0)
    if CENTER:
        z -= tl.load(stats_ptr + row * 2 + 1, row_mask, other=0.0)
    return z * rstd, rstd


@triton.jit
def pair_of_sums(first, second, row, row_mask, sums_out_ptr, sums_in_ptr, WIDTH: tl.constexpr):
    """Of whole rows, however wide. In one reduction, whose latency every row of a program's loop pays."""
    if sums_in_ptr is None:
        if second is None:
            first_sum, second_sum = row_sum(first), tl.zeros(row.shape, tl.float32)
        else:
            first_sum, second_sum = row_sum(tl.join(first, second)).split()
        store_chunk_sums(sums_out_ptr, row, row_mask, first_sum, second_sum)
    else:
        first_sum, second_sum = load_row_sums(sums_in_ptr, row, row_mask, WIDTH, first.shape[1])
    return first_sum, second_sum


@triton.jit
def gradient_sums(
    dxhat, xhat, row, row_mask, sums_out_ptr, sums_in_ptr, CENTER: tl.constexpr, WIDTH: tl.constexpr
):
    """Each row's Σ dxhat·xhat, and its Σ dxhat if CENTER."""
    return pair_of_sums(
        dxhat * xhat, dxhat if CENTER else None, row, row_mask, sums_out_ptr, sums_in_ptr, WIDTH
    )


@triton.jit
def standardize_grad(dxhat, xhat, rstd, sums, CENTER: tl.constexpr, WIDTH: tl.constexpr):
    """dz = (dxhat − mean(dxhat) − xhat·mean(dxhat·xhat))·rstd, the first mean only if CENTER."""
    along_xhat, along_ones = sums
    if CENTER:
        # A plain subtraction would fuse with the product that made dxhat. Equal terms would then not cancel,
        # and both factors would have to outlast the sums.
        dxhat = tl.fma(divide(along_ones, WIDTH) * 0.5, -2.0, dxhat)
    return (dxhat - xhat * (along_xhat * (1.0 / WIDTH))) * rstd
