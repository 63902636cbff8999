"""Lines too wide for registers.

Such a line is cut into chunks of BLOCK, a program each, and its kernel runs twice. The first run,
the survey, has no outputs but two sums for each chunk, so the rest of it compiles away. `merge` turns
those into two sums for each line, which the second run reads in place of its own.
"""

import triton
import triton.language as tl
from torch import Tensor

from . import launcher

_TILE_ELEMENTS = 512


@triton.jit
def write_survey(pointer, line, live, first, second):
    if pointer is not None:
        pointer += (line * tl.num_programs(1) + tl.program_id(1)) * 2
        tl.store(pointer, first, live)
        tl.store(pointer + 1, second, live)


@triton.jit
def read_survey(pointer, line, live):
    return tl.load(pointer + line * 2, live, other=0.0), tl.load(pointer + line * 2 + 1, live, other=0.0)


@triton.jit(do_not_specialize=["lines"])
def merge_kernel(
    chunks_ptr, merged_ptr, lines, MOMENTS: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, LINES: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    chunk = tl.arange(0, CHUNKS)[None, :]
    lanes = tl.minimum(tl.maximum(WIDTH - chunk * BLOCK, 0), BLOCK)
    first, second = read_survey(
        chunks_ptr, line * tl.cdiv(WIDTH, BLOCK) + chunk, (line < lines) & (lanes > 0)
    )
    if MOMENTS:
        rough = tl.sum(first * lanes, 1, keep_dims=True) / WIDTH
        merged = rough + tl.sum((first - rough) * lanes, 1, keep_dims=True) / WIDTH
        second += (first - merged) * (first - merged) * lanes
    else:
        merged = tl.sum(first, 1, keep_dims=True)
    write_survey(merged_ptr, line, line < lines, merged, tl.sum(second, 1, keep_dims=True))


def merge(chunks: Tensor, width: int, block: int, moments: bool) -> Tensor:
    """With `moments`, each pair is a mean and the sum of squares about it. Otherwise both are sums."""
    lines, padded = chunks.shape[0], triton.next_power_of_2(launcher.ceil_div(width, block))
    merged = launcher.scratch(chunks, lines, 2)
    tile_lines = max(_TILE_ELEMENTS // padded, 1)
    grid, constants = (launcher.ceil_div(lines, tile_lines), 1), (moments, width, block, tile_lines, padded)
    launcher.run(
        launcher.Launch(merge_kernel, chunks, grid, (chunks, merged), (lines,), (), constants, warps=4)
    )
    return merged
