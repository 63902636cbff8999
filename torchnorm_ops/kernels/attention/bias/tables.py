"""A small kernel that prepares the bias tables for `bias.py`: halved, in float32, and the time's in cells."""

from typing import Any

import torch
import triton
import triton.language as tl

from ....meta.common import Empty
from ....meta.hstu.attention import Forward
from ....meta.hstu.bias import has_bias
from ...runtime.assertions import assert_all
from ...runtime.device import Device
from ...runtime.launcher import Launcher
from ...runtime.layout import contiguous
from .buckets import BIASES, BUCKETS, CELLS, CROWDED, cell_of
from .lookup import MARGIN

CELLS_A_PROGRAM = tl.constexpr(32)  # and as many for the negative differences
CHUNK = tl.constexpr(128)
_PROGRAMS = CELLS.value // 2 // CELLS_A_PROGRAM.value


@triton.jit
def halve(table_ptr, halves_ptr, size, margin):
    for first in range(tl.program_id(0) * CHUNK, size + 2 * margin, tl.num_programs(0) * CHUNK):
        place = first + tl.arange(0, CHUNK)
        values = tl.load(table_ptr + tl.minimum(tl.maximum(place - margin, 0), size - 1))
        tl.store(halves_ptr + place, values.to(tl.float32) * 0.5, place < size + 2 * margin)


@triton.jit
def store_cells(table_ptr, cell, edge, below, above):
    """`below` and `above` are 32 bits each. The cell of the opposite differences is the mirror image."""
    below, above = (
        below.to(tl.uint32, bitcast=True).to(tl.int64),
        above.to(tl.uint32, bitcast=True).to(tl.int64),
    )
    tl.store(table_ptr + 2 * cell, edge)
    tl.store(table_ptr + 2 * cell + 1, below | (above << 32))
    tl.store(table_ptr + CELLS + 2 * cell, 1 - edge)
    tl.store(table_ptr + CELLS + 2 * cell + 1, above | (below << 32))


@triton.jit
def fill_cells(time_bias_ptr, boundaries_ptr, cells_ptr, count, armed):
    cell = tl.program_id(0) * CELLS_A_PROGRAM + tl.arange(0, CELLS_A_PROGRAM)
    low = tl.zeros((CELLS_A_PROGRAM,), tl.int32)  # the bucket of a cell's least difference
    high = tl.zeros((CELLS_A_PROGRAM,), tl.int32)  # and of its greatest
    crowded = tl.zeros((CHUNK,), tl.int32)
    for first in range(0, count, CHUNK):
        index = first + tl.arange(0, CHUNK)
        boundary = tl.load(boundaries_ptr + index, index < count, other=0)
        following = tl.load(boundaries_ptr + index + 1, index + 1 < count, other=0)
        assert_all((index + 1 >= count) | (boundary <= following), armed, "time_boundaries must not decrease")
        before = tl.where(index < count, tl.where(boundary > 0, cell_of(boundary - 1), -1), CELLS)
        at = tl.where(index < count, tl.where(boundary > 0, cell_of(boundary), -1), CELLS)
        low += tl.sum((before[None, :] < cell[:, None]).to(tl.int32), 1)
        high += tl.sum((at[None, :] <= cell[:, None]).to(tl.int32), 1)
        crowded |= ((boundary < following) & (before == cell_of(following))).to(tl.int32)
    edge = tl.load(boundaries_ptr + low, low < count, other=0)
    below, above = tl.load(time_bias_ptr + low), tl.load(time_bias_ptr + high)
    store_cells(cells_ptr + BIASES, cell, edge, below.to(tl.float32) * 0.5, above.to(tl.float32) * 0.5)
    store_cells(cells_ptr + BUCKETS, cell, edge, low, high)
    if tl.program_id(0) == 0:
        tl.store(cells_ptr + CROWDED, tl.max(crowded))


@triton.jit(do_not_specialize=["reach", "count"])
def bias_tables(
    position_bias_ptr, time_bias_ptr, boundaries_ptr, position_ptr, time_ptr, cells_ptr, reach, count, armed
):
    if position_ptr is not None:
        halve(position_bias_ptr, position_ptr, 2 * reach + 1, MARGIN)
    if time_ptr is not None:
        halve(time_bias_ptr, time_ptr, count + 1, margin=0)
        fill_cells(time_bias_ptr, boundaries_ptr, cells_ptr, count, armed)


_POINTERS = ("position_ptr", "time_ptr", "boundaries_ptr", "cells_ptr", "query_times_ptr", "key_times_ptr")
_NO_TABLES = dict.fromkeys(_POINTERS)


def _table_sizes(a: Forward) -> dict[str, int | None]:
    return dict(
        reach=None if a.position_bias is None else int(a.position_bias.shape[0]) // 2,
        count=None if a.time_boundaries is None else int(a.time_boundaries.shape[0]),
    )


def bias_constants(a: Forward) -> dict[str, Any]:
    """The arguments of an attention kernel that `BiasTables.fill` does not give."""
    return _table_sizes(a) | ({} if has_bias(a) else _NO_TABLES)


class BiasTables:
    """`fill` gives an attention kernel's arguments."""

    def __init__(self, a: Forward, device: Device) -> None:
        self._launcher = Launcher(bias_tables, device, constants=_table_sizes(a), warps=4, asserts=True)

    def fill(self, a: Forward, empty: Empty) -> dict[str, Any]:
        if not has_bias(a):
            return {}
        position, time = a.position_bias, a.time_bias
        tables = dict(
            position_ptr=None
            if position is None
            else empty((position.shape[0] + 2 * MARGIN.value,), torch.float32),
            time_ptr=None if time is None else empty(time.shape, torch.float32),
            cells_ptr=None if time is None else empty((CROWDED.value + 1,), torch.int64),
            boundaries_ptr=contiguous(a.time_boundaries),
        )
        self._launcher.launch(
            (_PROGRAMS, 1), position_bias_ptr=contiguous(position), time_bias_ptr=contiguous(time), **tables
        )
        return dict(tables, query_times_ptr=contiguous(a.query_times), key_times_ptr=contiguous(a.key_times))
