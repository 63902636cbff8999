"""Adding up the partial sums that many programs stored, in a fixed order."""

from collections.abc import Callable, Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.device import Device
from ..runtime.launcher import Launcher, ceil_div, clamp
from ..runtime.overlap import wait_for_last_kernel
from .tile import load, store

# Takes the rows, the partials and the totals.
AddUp = Callable[[int, Sequence[Tensor], Sequence[Tensor]], None]

_TILE_ELEMENTS = 4096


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
    first_partials_ptr,
    first_total_ptr,
    second_partials_ptr,
    second_total_ptr,
    rows,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """total[column] = Σ partials[row, column], for one parameter or two."""
    wait_for_last_kernel(OVERLAP)
    if tl.program_id(1) == 0:
        add_up_columns(first_partials_ptr, first_total_ptr, rows, WIDTH, ROWS, BLOCK)
    else:
        add_up_columns(second_partials_ptr, second_total_ptr, rows, WIDTH, ROWS, BLOCK)


def prepare_add_up(device: Device, width: int, count: int, overlap: bool) -> AddUp:
    """What sums that many `[rows, width]` tensors into totals. One launch serves a weight and its bias."""
    block = clamp(1 << (width // 128).bit_length(), 8, 512)  # about one program an SM
    constants = dict(WIDTH=width, ROWS=_TILE_ELEMENTS // block, BLOCK=block, OVERLAP=overlap)
    programs = ceil_div(width, block)
    launchers = {
        first: Launcher(add_up_kernel, device, constants=constants, warps=8, starts_early=overlap)
        for first in range(0, count, 2)
    }

    def add_up(rows: int, partials: Sequence[Tensor], totals: Sequence[Tensor]) -> None:
        for first, launcher in launchers.items():
            paired = first + 1 < count
            launcher.launch(
                (programs, 2 if paired else 1),
                first_partials_ptr=partials[first],
                first_total_ptr=totals[first],
                second_partials_ptr=partials[first + 1] if paired else None,
                second_total_ptr=totals[first + 1] if paired else None,
                rows=rows,
            )

    return add_up
