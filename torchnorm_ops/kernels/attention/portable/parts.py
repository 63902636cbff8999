"""Splitting a tile's keys among programs, where the tiles alone would leave SMs idle.

There is no softmax, so the parts' results simply add. The plan sizes the parts, and puts the split tiles
first. Each part stores float32 sums at its slot, and a small kernel adds those in a fixed order.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....meta.common import Empty
from ...runtime.device import Device
from ...runtime.launcher import Launcher
from ...runtime.overlap import can_overlap, wait_for_last_kernel
from ..tile.jagged import head_rows, padded, rows_type, store_tile
from ..work.plan import FIELDS, FIRST_QUERY, LENGTH, PART, PARTS, QUERY_START, ROTATION, Plan
from .strides import Heads

FEW_PARTS, MANY_PARTS = tl.constexpr(18), tl.constexpr(36)
_HELPERS = 4  # programs for each head of each part


@triton.jit
def part_rows(parts_ptr, slot, head, HEADS: tl.constexpr, BLOCK: tl.constexpr, V: tl.constexpr):
    return rows_type()(parts_ptr + (slot * HEADS + head) * (BLOCK * V), tl.cast(V, tl.int64))


@triton.jit
def add_rows(
    source,
    out_rows,
    first,
    length,
    rotation,
    parts,
    turn,
    turns,
    HEADS: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr,
    ELEMENTS: tl.constexpr,
):
    """A turn is about ELEMENTS of the tile. The loads of AT_ONCE parts are in flight together."""
    ROWS: tl.constexpr = min(max(ELEMENTS // padded(V), 1), BLOCK)
    rows = tl.minimum(length + rotation - first, BLOCK)
    for first_row in range(turn * ROWS, rows, turns * ROWS):
        row, column = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, padded(V))[None, :]
        sums = tl.zeros((ROWS, padded(V)), tl.float32)
        for group in range(0, parts, AT_ONCE):
            for n in tl.static_range(AT_ONCE):
                pointers = source + (group + n) * (HEADS * BLOCK * V) + (row * V + column)
                sums += tl.load(pointers, (group + n < parts) & (row < rows) & (column < V), other=0.0)
        store_tile(out_rows, first + first_row, length, sums, V, rotation)


@triton.jit
def attention_add_parts(
    parts_ptr,
    plan_ptr,
    out_ptr,
    out_gap,
    out_stride,
    OUT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """out = Σ parts, for each tile that has several. The programs of its slots take turns with its rows."""
    slot, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    entry = plan_ptr + slot * FIELDS
    length, first = tl.load(entry + LENGTH).to(tl.int32), tl.load(entry + FIRST_QUERY).to(tl.int32)
    part, parts = tl.load(entry + PART).to(tl.int32), tl.load(entry + PARTS).to(tl.int32)
    q_start, rotation = tl.load(entry + QUERY_START), tl.load(entry + ROTATION).to(tl.int32)
    is_idle = (length == 0) | (parts == 1)
    if (slot == 0) | ~is_idle:  # some program must, or this kernel could end before the forward
        wait_for_last_kernel(OVERLAP)  # the plan was whole before this kernel could start
    if is_idle:
        return
    out_rows = head_rows(out_ptr, q_start, head, out_gap, out_stride, OUT_STRIDE, V)
    source = part_rows(parts_ptr, slot - part, head, HEADS, BLOCK, V).pointer
    turn, turns = part * tl.num_programs(1) + tl.program_id(1), parts * tl.num_programs(1)
    if parts <= FEW_PARTS:
        add_rows(
            source, out_rows, first, length, rotation, parts, turn, turns, HEADS, V, BLOCK, FEW_PARTS, 512
        )
    else:  # there are programs to spare, and each round of loads takes the L2 cache's latency
        add_rows(
            source, out_rows, first, length, rotation, parts, turn, turns, HEADS, V, BLOCK, MANY_PARTS, 128
        )


class PartSums:
    def __init__(self, device: Device, v_size: int) -> None:
        self._device, self._v_size = device, v_size
        self._launcher_for = functools.cache(self._launcher)

    def _launcher(self, heads: int, block: int, stride: int | None) -> Launcher:
        overlap = can_overlap(self._device)
        constants = dict(HEADS=heads, V=self._v_size, BLOCK=block, OUT_STRIDE=stride, OVERLAP=overlap)
        return Launcher(attention_add_parts, self._device, constants=constants, warps=4, starts_early=overlap)

    def allocate(self, slots: int, heads: int, block: int, empty: Empty) -> Tensor:
        return empty((slots, heads, block, self._v_size), torch.float32)

    def add_up(self, parts: Tensor, plan: Plan, out: Heads) -> None:
        (_, heads, block, _), (tensor, gap, constant_stride, stride) = parts.shape, out
        launcher = self._launcher_for(heads, block, constant_stride)
        launcher.launch(
            (plan.split_slots * heads, _HELPERS),
            parts_ptr=parts,
            plan_ptr=plan.entries,
            out_ptr=tensor,
            out_gap=gap,
            out_stride=stride,
        )
