"""What the row kernels share.

A *line* is a run of WIDTH columns that is normalized together: a row, or one head of a row. A
program works on a float32 tile of LINES lines by BLOCK lanes, which is zero wherever it overhangs.
`wide` explains lines that are wider than BLOCK.
"""

import triton
import triton.language as tl

from .wide import merge_chunk, own_chunk, read_survey, write_survey


@triton.jit
def tile_lines(tile, LINES: tl.constexpr):
    return tl.cast(tile, tl.int64) * LINES + tl.arange(0, LINES)[:, None]


@triton.jit
def tile_lanes(first, LINES: tl.constexpr, BLOCK: tl.constexpr):
    """As tall as the tile: a parameter loaded as a single line gets a layout that costs conversions."""
    return tl.broadcast_to(first + tl.arange(0, BLOCK)[None, :], (LINES, BLOCK))


@triton.jit
def trim(values, lane, WIDTH: tl.constexpr):
    """Zero the overhang. That also spares the arithmetic of any vector that overhangs entirely."""
    return tl.where(lane < WIDTH, values, 0.0)


@triton.jit
def load(pointer, row, column, mask, WIDTH: tl.constexpr, gap=0):
    """Elements of a matrix of that width, or zeros if there is none."""
    if pointer is None:
        values = tl.zeros(mask.shape, tl.float32)
    else:
        values = tl.load(pointer + (row * WIDTH + row * gap) + column, mask, other=0.0).to(tl.float32)
    return values


@triton.jit
def store(pointer, row, column, mask, WIDTH: tl.constexpr, values):
    if pointer is not None:
        tl.store(pointer + row * WIDTH + column, values.to(pointer.dtype.element_ty), mask)


@triton.jit
def load_parameter(pointer, index, mask, ABSENT: tl.constexpr, offset=None):
    """A weight or a bias, which is ABSENT if there is none."""
    if pointer is None:
        values = tl.full(index.shape, ABSENT, tl.float32)
    else:
        values = tl.load(pointer + index, mask, other=0.0).to(tl.float32)
        if offset is not None:
            values += tl.cast(offset, tl.float32)
    return values


@triton.jit
def store_partial(pointer, sums, WIDTH: tl.constexpr):
    """This program's share of a parameter's gradient, for `partials.add_up`."""
    first = own_chunk(WIDTH, sums.shape[1])
    sums = trim(sums, tile_lanes(first, sums.shape[0], sums.shape[1]), WIDTH)
    lane = tile_lanes(first, 1, sums.shape[1])
    store(pointer, tl.program_id(0).to(tl.int64), lane, lane < WIDTH, WIDTH, tl.sum(sums, 0, keep_dims=True))


@triton.jit
def line_sum(values):
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def divide(total, count):
    """With the remainder put back: Triton's `/` is approximate, which would show in a large mean."""
    count = tl.cast(count, tl.float32)
    quotient = total * (1.0 / count)
    return quotient + (total - quotient * count) * (1.0 / count)


@triton.jit
def no_moments(line, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """A mean, and the sum of squares about it. In float32, each chunk would add an error to a large mean."""
    return tl.zeros(line.shape, tl.float64 if WIDTH > BLOCK else tl.float32), tl.zeros(line.shape, tl.float32)


@triton.jit
def measure(z, first, moments, CENTER: tl.constexpr, WIDTH: tl.constexpr):
    """The moments of each line, up to the end of this tile."""
    BLOCK: tl.constexpr = z.shape[1]
    lanes = tl.minimum(WIDTH - first, BLOCK)
    mean = divide(line_sum(z), lanes) if CENTER else tl.zeros(moments[0].shape, tl.float32)
    deviation = trim(z - mean, tile_lanes(first, z.shape[0], BLOCK), WIDTH)
    if WIDTH > BLOCK:
        share = divide(lanes, first + lanes)
        moments = merge_chunk(moments, first, mean, deviation, lanes, share, CENTER)
    else:
        moments = mean, line_sum(deviation * deviation)
    return moments


@triton.jit
def standardize(z, line, live, moments, eps, stats_ptr, CENTER: tl.constexpr, WIDTH: tl.constexpr):
    """Normalize each line, and store its statistics. The result is not zero on overhanging lanes."""
    mean = moments[0].to(tl.float32)
    rstd = tl.rsqrt(moments[1] * (1.0 / WIDTH) + tl.cast(eps, tl.float32))
    tl.store(stats_ptr + line * (2 if CENTER else 1), rstd, live)
    if CENTER:
        tl.store(stats_ptr + line * 2 + 1, mean, live)
        z -= mean
    return z * rstd


@triton.jit
def restandardize(z, line, live, stats_ptr, CENTER: tl.constexpr):
    """`standardize` from its saved statistics. Also returns 1/σ."""
    rstd = tl.load(stats_ptr + line * (2 if CENTER else 1), live, other=0.0)
    if CENTER:
        z -= tl.load(stats_ptr + line * 2 + 1, live, other=0.0)
    return z * rstd, rstd


@triton.jit
def standardize_grad(
    dxhat, xhat, rstd, line, live, lane, survey_out, survey_in,
    CENTER: tl.constexpr, WIDTH: tl.constexpr, plus=None,
):  # fmt: skip
    """Pull `dxhat` back through `standardize`. Adding `plus` here frees its registers before the sums."""
    dxhat, xhat = trim(dxhat, lane, WIDTH), trim(xhat, lane, WIDTH)
    direct = dxhat * rstd if plus is None else dxhat * rstd + trim(plus, lane, WIDTH)
    if survey_in is None:
        if CENTER:  # in one reduction, whose latency every row of a program's loop pays
            along_xhat, along_ones = line_sum(tl.join(dxhat * xhat, dxhat)).split()
        else:
            along_xhat, along_ones = line_sum(dxhat * xhat), tl.zeros(line.shape, tl.float32)
        write_survey(survey_out, line, live, along_xhat, along_ones)
    else:
        along_xhat, along_ones = read_survey(survey_in, line, live, WIDTH, xhat.shape[1])
    step = rstd * (-1.0 / WIDTH)
    return direct + (xhat * (along_xhat * step) + along_ones * step)


@triton.jit
def exp_minus(z):
    return tl.exp2(z * -1.4426950408889634)


@triton.jit
def sigmoid(z):
    """Within 3 ulp like `tl.sigmoid`, in a third of the instructions."""
    root = tl.rsqrt(1 + exp_minus(z))
    return root * root


@triton.jit
def activate(z, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        z = z * sigmoid(z)
    elif ACTIVATION == "sigmoid":
        z = sigmoid(z)
    return z


@triton.jit
def activate_grad(dy, z, ACTIVATION: tl.constexpr):
    if ACTIVATION != "none":
        sigma = sigmoid(z)
        rest = tl.minimum(exp_minus(z), 3e38) * sigma  # 1 - σ, without its cancellation near σ = 1
        dy *= sigma * (1 + z * rest if ACTIVATION == "silu" else rest)
    return dy
