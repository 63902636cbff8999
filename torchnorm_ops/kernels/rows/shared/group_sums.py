"""A gradient with a row for each group of rows: each program's partial sums, then their totals.

A backward program takes a run of consecutive tiles, as long as every other's, whatever the groups' size. No
tile crosses a group's end. The program's sums for a group go to row program + group of the partials, which no
other pair has, since both numbers only grow along the tiles.
"""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....meta.common import Empty
from ...common.tile import load, store, tile_columns
from ...runtime.device import Device
from ...runtime.launcher import Launcher, ceil_div, clamp
from ...runtime.overlap import wait_for_last_kernel
from .partial_sums import store_partial

# Takes the backward's rows and programs, the partials and the totals.
AddUpGroups = Callable[[int, int, Sequence[Tensor], Sequence[Tensor]], None]

_NARROW, _WIDE = 32, 256  # the columns that a program adds up
_PARTIALS = ("first_partials_ptr", "second_partials_ptr", "third_partials_ptr")
_TOTALS = ("first_totals_ptr", "second_totals_ptr", "third_totals_ptr")


@triton.jit
def count_tiles(groups, span, programs, ROWS: tl.constexpr):
    """Those of a group, and of a program. An empty group has one too, so that its sums are stored."""
    group_tiles = tl.maximum(tl.cdiv(span, ROWS), 1)
    return group_tiles, tl.cdiv(tl.cast(groups, tl.int64) * group_tiles, programs)


@triton.jit
def groups_of_program(groups, span, ROWS: tl.constexpr):
    """Where this program's tiles start and end, and how many a group has."""
    group_tiles, share = count_tiles(groups, span, tl.num_programs(0), ROWS)
    start = tl.program_id(0) * share
    return start, tl.minimum(start + share, tl.cast(groups, tl.int64) * group_tiles), group_tiles


@triton.jit
def store_group_partial(pointer, sums, group, WIDTH: tl.constexpr):
    if pointer is not None:
        store_partial(pointer + group * WIDTH, sums, WIDTH)


@triton.jit
def add_up_group(partials, totals, start, end, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's columns of its group, from those rows of the three partials."""
    group, column = tl.program_id(0).to(tl.int64), tile_columns(tl.program_id(1) * BLOCK, 1, BLOCK)
    first = tl.zeros((ROWS, BLOCK), tl.float32)
    second, third = first, first
    for step in range(start, end, ROWS):
        row = step + tl.arange(0, ROWS)[:, None]
        mask = (row < end) & (column < WIDTH)
        first += load(partials[0], row, column, mask, WIDTH)
        second += load(partials[1], row, column, mask, WIDTH)
        third += load(partials[2], row, column, mask, WIDTH)
    store(totals[0], group, column, column < WIDTH, WIDTH, tl.sum(first, 0, keep_dims=True))
    store(totals[1], group, column, column < WIDTH, WIDTH, tl.sum(second, 0, keep_dims=True))
    store(totals[2], group, column, column < WIDTH, WIDTH, tl.sum(third, 0, keep_dims=True))


@triton.jit(do_not_specialize=["rows", "programs"])
def add_up_groups_kernel(
    first_partials_ptr,
    second_partials_ptr,
    third_partials_ptr,
    first_totals_ptr,
    second_totals_ptr,
    third_totals_ptr,
    rows,
    programs,
    BACKWARD_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    NARROW: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """totals[group] = Σ partials[program + group], over the programs that had its tiles."""
    group, groups = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    group_tiles, share = count_tiles(groups, rows // groups, programs, BACKWARD_ROWS)
    start, end = group + group * group_tiles // share, group + tl.cdiv((group + 1) * group_tiles, share)
    partials = first_partials_ptr, second_partials_ptr, third_partials_ptr
    totals = first_totals_ptr, second_totals_ptr, third_totals_ptr
    wait_for_last_kernel(OVERLAP)
    if tl.num_programs(1) * NARROW >= WIDTH:
        add_up_group(partials, totals, start, end, WIDTH, ROWS=32, BLOCK=NARROW)
    else:
        add_up_group(partials, totals, start, end, WIDTH, ROWS=2, BLOCK=WIDE)


def empty_partials(totals: Tensor, programs: int, empty: Empty) -> Tensor:
    width = totals.shape[-1]
    return empty((programs + totals.numel() // width, width), torch.float32)


def prepare_add_up_groups(
    device: Device, width: int, tile_rows: int, count: int, overlap: bool
) -> AddUpGroups:
    """For up to three gradients, from a backward whose tiles have that many rows."""
    constants = dict(BACKWARD_ROWS=tile_rows, WIDTH=width, NARROW=_NARROW, WIDE=_WIDE, OVERLAP=overlap)
    launcher = Launcher(
        add_up_groups_kernel,
        device,
        constants=constants | dict.fromkeys(_PARTIALS[count:] + _TOTALS[count:]),
        positional=("rows", "programs", *_PARTIALS[:count], *_TOTALS[:count]),
        warps=2,
        starts_early=overlap,
    )

    def add_up(rows: int, programs: int, partials: Sequence[Tensor], totals: Sequence[Tensor]) -> None:
        groups = totals[0].numel() // width
        # Few groups have many partials each, and need narrow blocks to fill the GPU. The kernel tells by its
        # grid which it has, so that a compiled graph needs no guard.
        blocks = clamp(16 * device.sms // (groups + 1), ceil_div(width, _WIDE), ceil_div(width, _NARROW))
        launcher.launch((groups, blocks), rows, programs, *partials, *totals)

    return add_up
