"""The last step of a parameter's gradient: partial sums added in a fixed order, so results repeat."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from . import launcher
from .tile import load, store

_TILE_ELEMENTS = 4096


@triton.jit
def let_next_kernel_start(OVERLAP: tl.constexpr):
    """`add_up` can then be launched while its partial sums are being made, which hides that latency."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def add_up_columns(
    partials_ptr, total_ptr, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        sums += load(partials_ptr, row, column, (row < rows) & (column < WIDTH), WIDTH)
    store(total_ptr, 0, column, column < WIDTH, WIDTH, tl.sum(sums, 0, keep_dims=True))


@triton.jit(do_not_specialize=["rows"])
def add_up_kernel(
    first_partials, first_total, second_partials, second_total, rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
    if tl.program_id(1) == 0:
        add_up_columns(first_partials, first_total, rows, WIDTH, ROWS, BLOCK)
    else:
        add_up_columns(second_partials, second_total, rows, WIDTH, ROWS, BLOCK)


def add_up(pairs: Sequence[tuple[Tensor, Tensor]], overlap: bool) -> None:
    """Sum each `[rows, width]` tensor into its `[width]` total. One launch serves a weight and its bias."""
    for start in range(0, len(pairs), 2):
        batch = pairs[start : start + 2]
        rows, width = batch[0][0].shape[0], int(batch[0][1].shape[0])
        block = min(max(1 << (width // 128).bit_length(), 8), 512)  # about one program a processor
        grid = (launcher.ceil_div(width, block), len(batch))
        tensors = (*batch[0], *(batch[1] if len(batch) == 2 else (None, None)))
        constants = (width, _TILE_ELEMENTS // block, block, overlap)
        launcher.run(launcher.Launch(
            add_up_kernel, batch[0][0], grid, tensors, (rows,), (), constants, warps=8, overlaps=overlap
        ))  # fmt: skip
