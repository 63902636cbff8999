"""Checking that a subset's indices name each row once, with no count across programs.

A small kernel notes which entry names each row, in memory that nothing clears. The first programs of the
forward then check both ways. A row's note must be an entry that names it, and each entry its row's note.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from ...meta.common import Empty, Launch
from ..runtime.assertions import assert_all
from ..runtime.device import Device
from ..runtime.launcher import Launcher, ceil_div
from ..runtime.layout import contiguous

ENTRIES = tl.constexpr(256)  # that each program notes


@triton.jit
def note_namers(subset_ptr, namers_ptr, entry, entries):
    index = tl.load(subset_ptr + entry, entry < entries, other=0)
    tl.store(namers_ptr + index - 1, entry.to(namers_ptr.dtype.element_ty), (index > 0) & (index <= entries))


@triton.jit(do_not_specialize=["rows"])
def invert_subsets(x0_subset_ptr, out_subset_ptr, namers_ptr, rows):
    """namers[0, x0_subset[i] − 1] = i, and namers[1, out_subset[i] − 1] = i"""
    entry = tl.program_id(0).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
    note_namers(x0_subset_ptr, namers_ptr, entry, rows)
    note_namers(out_subset_ptr, namers_ptr + rows, entry, rows)


@triton.jit
def names_each_once(subset_ptr, namers_ptr, own, entries, count):
    """`own` counts both the entries and the `count` rows, which are no more. A note has 32 bits."""
    index = tl.load(subset_ptr + own, own < entries, other=0)
    namer = tl.load(namers_ptr + own, own < count, other=0).to(tl.uint32, bitcast=True).to(tl.int64)
    in_range = (index > 0) & (index <= count)
    is_noted = tl.load(namers_ptr + index - 1, in_range, other=0) == own.to(tl.int32)
    is_named = tl.load(subset_ptr + namer, (own < count) & (namer < entries), other=0) == own + 1
    return ((index == 0) | (in_range & is_noted)) & ((own >= count) | is_named)


@triton.jit
def check_subsets(
    x0_subset_ptr, out_subset_ptr, namers_ptr, rows, x0_rows, out_rows, ROWS: tl.constexpr, armed
):
    # At least ROWS, so the forward has enough programs. With 256, one warp needs more registers.
    CHECKED: tl.constexpr = ROWS if ROWS > 128 else 128
    first = tl.program_id(0).to(tl.int64) * CHECKED
    if first < rows:
        own = first + tl.arange(0, CHECKED)
        x0_is_right = names_each_once(x0_subset_ptr, namers_ptr, own, rows, x0_rows)
        out_is_right = names_each_once(out_subset_ptr, namers_ptr + rows, own, rows, out_rows)
        assert_all(x0_is_right, armed, "x0_subset must hold each row's number once and otherwise 0")
        assert_all(out_is_right, armed, "out_subset must hold each row's number once and otherwise 0")


def with_namers(forward: Callable[..., None], device: Device) -> Launch:
    """`forward` is a launch that also takes the notes."""
    names = ("x0_subset_ptr", "out_subset_ptr", "namers_ptr", "rows")
    invert, entries = Launcher(invert_subsets, device, constants={}, positional=names, warps=4), ENTRIES.value

    def launch(a: Any, results: Any, empty: Empty) -> None:
        rows = a.x0_subset.shape[0]
        namers = empty((2, rows), torch.int32)
        invert.launch(
            (ceil_div(rows, entries), 1), contiguous(a.x0_subset), contiguous(a.out_subset), namers, rows
        )
        forward(a, results, empty, namers)

    return launch
