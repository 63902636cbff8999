"""Lines too wide for registers, which are cut into chunks of BLOCK lanes and read twice.

Forward, a program measures its line on the way out, and writes it on the way back, when the L2 cache
still holds it. A line that fits is the case of a single step, which does both.

Backward keeps the parameters' gradients in registers, so each chunk has programs of its own, and the
kernel runs twice. The first run, the survey, has no outputs but two sums for each chunk, so the rest of
it compiles away. The second run adds those up in place of its own.
"""

import triton
import triton.language as tl


@triton.jit
def forward_steps(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    return (WIDTH - 1) // BLOCK * 2 + 1


@triton.jit
def visit(step, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The first lane of this step's chunk, whether to measure it, and whether to write it."""
    TURN: tl.constexpr = (WIDTH - 1) // BLOCK
    return tl.minimum(step, 2 * TURN - step) * BLOCK, step <= TURN, step >= TURN


@triton.jit
def own_chunk(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The first lane of a backward program."""
    return tl.program_id(1) * BLOCK if WIDTH > BLOCK else 0


@triton.jit
def in_order(tile, tiles, survey_out):
    """The survey takes a program's tiles last to first, so the second run starts on those in the cache."""
    if survey_out is not None:
        first = tl.program_id(0)
        tile = first + (tiles - 1 - tile) // tl.num_programs(0) * tl.num_programs(0)
    return tile


@triton.jit
def write_survey(pointer, line, live, first, second):
    if pointer is not None:
        pointer += (line * tl.num_programs(1) + tl.program_id(1)) * 2
        tl.store(pointer, first, live)
        tl.store(pointer + 1, second, live)


@triton.jit
def read_survey(pointer, line, live, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """As scalars, since a tile of a wide line has only that line. Tensors would cost layout conversions."""
    CHUNKS: tl.constexpr = (WIDTH - 1) // BLOCK + 1
    chunk = tl.arange(0, triton.next_power_of_2(CHUNKS))[None, :]
    pointer += (line * CHUNKS + chunk) * 2
    mask = live & (chunk < CHUNKS)
    return tl.sum(tl.load(pointer, mask, other=0.0)), tl.sum(tl.load(pointer + 1, mask, other=0.0))


@triton.jit
def merge_chunk(moments, count, mean, deviation, lanes, share, CENTER: tl.constexpr):
    """Add a chunk to the moments of `count` lanes, by the formula of Chan, Golub and LeVeque.

    Its `lanes` are that `share` of them all. What its deviations add up to is the error of its mean.
    """
    squares, residue = tl.sum(tl.join(deviation * deviation, deviation), 1, keep_dims=True).split()
    distance = (mean - moments[0]).to(tl.float32)
    if CENTER:
        distance += residue / lanes
    shift = distance * share
    return moments[0] + shift, moments[1] + squares + distance * count * shift
