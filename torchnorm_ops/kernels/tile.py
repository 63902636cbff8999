"""What the row kernels share.

A *line* is a run of WIDTH columns that is normalized together: a row, or one head of a row. A
program works on a float32 tile of LINES lines by BLOCK lanes, which is zero wherever it overhangs.

A line too wide for registers is cut into chunks of BLOCK, a program each, and the kernel runs
twice. The *survey* has no outputs but each chunk's sums, so the rest of it compiles away. The second
run adds those up in place of its own.
"""

import triton
import triton.language as tl


@triton.jit
def tile_lines(tile, LINES: tl.constexpr):
    return tl.cast(tile, tl.int64) * LINES + tl.arange(0, LINES)[:, None]


@triton.jit
def first_lane(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    return tl.program_id(1) * BLOCK if WIDTH > BLOCK else 0


@triton.jit
def tile_lanes(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    return first_lane(WIDTH, BLOCK) + tl.arange(0, BLOCK)[None, :]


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
def store_partial(pointer, sums, lane, WIDTH: tl.constexpr):
    """This program's share of a parameter's gradient, for `partials.add_up`."""
    store(pointer, tl.program_id(0).to(tl.int64), lane, lane < WIDTH, WIDTH, tl.sum(sums, 0, keep_dims=True))


@triton.jit
def write_survey(pointer, line, live, first, second, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    if pointer is not None:
        pointer += (line * ((WIDTH + BLOCK - 1) // BLOCK) + tl.program_id(1)) * 2
        tl.store(pointer, first, live)
        tl.store(pointer + 1, second, live)


@triton.jit
def read_survey(pointer, line, live, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Both sums of every chunk of these lines, and the number of lanes in each chunk."""
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    chunk = tl.arange(0, triton.next_power_of_2(CHUNKS))[None, :]
    pointer += (line * CHUNKS + chunk) * 2
    mask = live & (chunk < CHUNKS)
    lanes = tl.minimum(tl.maximum(WIDTH - chunk * BLOCK, 0), BLOCK)
    return tl.load(pointer, mask, other=0.0), tl.load(pointer + 1, mask, other=0.0), lanes


@triton.jit
def line_sum(values):
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def standardize(
    z, line, live, lane, eps, stats_ptr, survey_out, survey_in,
    CENTER: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Normalize each line, and store its statistics. The result is not zero on overhanging lanes."""
    mean = tl.zeros(line.shape, tl.float32)
    if survey_in is None:
        if CENTER:
            lanes = tl.cast(tl.minimum(WIDTH - first_lane(WIDTH, BLOCK), BLOCK), tl.float32)
            # Triton's `/` is approximate, and an error in a large mean would show in the result.
            mean = tl.div_rn(line_sum(z), lanes)
        deviation = tl.where(lane < WIDTH, z - mean, 0.0)
        squares = line_sum(deviation * deviation)
        write_survey(survey_out, line, live, mean, squares, WIDTH, BLOCK)
    else:
        means, chunk_squares, lanes = read_survey(survey_in, line, live, WIDTH, BLOCK)
        if CENTER:
            rough = line_sum(means * lanes) / WIDTH
            mean = rough + line_sum((means - rough) * lanes) / WIDTH
            chunk_squares += (means - mean) * (means - mean) * lanes
        squares = line_sum(chunk_squares)
    rstd = tl.rsqrt(squares * (1.0 / WIDTH) + tl.cast(eps, tl.float32))
    if stats_ptr is not None:
        writes = live & (first_lane(WIDTH, BLOCK) == 0)
        tl.store(stats_ptr + line * (2 if CENTER else 1), rstd, writes)
        if CENTER:
            tl.store(stats_ptr + line * 2 + 1, mean, writes)
    return (z - mean) * rstd


@triton.jit
def restandardize(z, line, live, lane, stats_ptr, CENTER: tl.constexpr, WIDTH: tl.constexpr):
    """`standardize` from its saved statistics. Also returns 1/σ."""
    rstd = tl.load(stats_ptr + line * (2 if CENTER else 1), live, other=0.0)
    if CENTER:
        z = tl.where(lane < WIDTH, z - tl.load(stats_ptr + line * 2 + 1, live, other=0.0), 0.0)
    return z * rstd, rstd


@triton.jit
def standardize_grad(
    dxhat, xhat, rstd, line, live, survey_out, survey_in,
    CENTER: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Pull `dxhat`, zero on overhanging lanes, back through `standardize`."""
    if survey_in is None:
        along_xhat = line_sum(dxhat * xhat)
        along_ones = line_sum(dxhat) if CENTER else tl.zeros(line.shape, tl.float32)
        write_survey(survey_out, line, live, along_xhat, along_ones, WIDTH, BLOCK)
    else:
        chunks_xhat, chunks_ones, _ = read_survey(survey_in, line, live, WIDTH, BLOCK)
        along_xhat, along_ones = line_sum(chunks_xhat), line_sum(chunks_ones)
    return (dxhat - (xhat * (along_xhat * (1.0 / WIDTH)) + along_ones * (1.0 / WIDTH))) * rstd


@triton.jit
def activate(z, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        z = z * tl.sigmoid(z)
    elif ACTIVATION == "sigmoid":
        z = tl.sigmoid(z)
    return z


@triton.jit
def activate_grad(dy, z, ACTIVATION: tl.constexpr):
    if ACTIVATION != "none":
        sigma = tl.sigmoid(z)
        dy *= sigma * (1 + z * (1 - sigma) if ACTIVATION == "silu" else 1 - sigma)
    return dy
