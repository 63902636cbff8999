"""Copying new tokens into a paged cache. Inductor never traces this kernel, so it may take tuples."""

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from ..meta.common import Empty, Launch
from ..meta.hstu.paged import BITS, Append, NoResults
from .attention.plan import MOST_CACHED, clamp
from .runtime.device import device_of
from .runtime.launcher import Launcher, ceil_div

_TILE_BYTES = 4096
_MOST_ROWS = 128


@triton.jit
def offset_of(element, SIZES: tl.constexpr, STRIDES: tl.constexpr):
    """Of an element of a token. The dimensions run from the last to the first."""
    offset = tl.zeros(element.shape, tl.int64)
    for dim in tl.static_range(len(SIZES) - 1):
        offset += (element % SIZES[dim]).to(tl.int64) * STRIDES[dim]
        element //= SIZES[dim]
    return offset + element.to(tl.int64) * STRIDES[len(SIZES) - 1]


@triton.jit(do_not_specialize=["tokens", "batch", "table_width", "page_count", "page_size"])
def append_kernel(
    cache_ptr,
    values_ptr,
    offsets_ptr,
    page_table_ptr,
    cache_lengths_ptr,
    targets_ptr,
    tokens,
    batch,
    table_width,
    page_count,
    page_size,
    page_stride,
    slot_stride,
    token_stride,
    SIZES: tl.constexpr,
    CACHE_STRIDES: tl.constexpr,
    VALUE_STRIDES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """cache[page, slot] = values[row], for each row that is no target or padding, and has a page."""
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // CHUNKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    element = tl.program_id(0) % CHUNKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    source = values_ptr + row * token_stride + offset_of(element, SIZES, VALUE_STRIDES)
    values = tl.load(source, (row < tokens) & (element < WIDTH))

    sequence, span = tl.zeros((ROWS, 1), tl.int32), tl.cast(batch, tl.int32)
    while span > 1:  # binary search for the last sequence that starts at or before the row
        middle = sequence + span // 2
        sequence = tl.where(tl.load(offsets_ptr + middle) <= row, middle, sequence)
        span -= span // 2
    start = clamp(tl.load(offsets_ptr + sequence), tokens)
    end = clamp(tl.load(offsets_ptr + sequence + 1), tokens)
    if targets_ptr is not None:
        end -= clamp(tl.load(targets_ptr + sequence), tokens)
    cached = tl.load(cache_lengths_ptr + sequence).to(tl.int64)
    index = cached + (row - start)
    capacity = tl.minimum(tl.cast(table_width, tl.int64) * page_size, MOST_CACHED)
    kept = (row >= start) & (row < end) & (cached >= 0) & (cached < capacity) & (index < capacity)
    index = tl.where(kept, index, 0).to(tl.int32)
    entry = page_table_ptr + sequence.to(tl.int64) * table_width + index // page_size
    page = tl.load(entry, kept, other=-1).to(tl.int64)
    target = cache_ptr + page * page_stride + (index % page_size).to(tl.int64) * slot_stride
    written = (page >= 0) & (page < page_count) & (element < WIDTH)
    tl.store(target + offset_of(element, SIZES, CACHE_STRIDES), values, written)


def _token_layout(sizes: Sequence[int], in_cache: Sequence[int], in_values: Sequence[int]) -> dict[str, Any]:
    """From the last dimension to the first. Those that are evenly spaced in both tensors become one."""
    dims: list[tuple[int, int, int]] = []
    for size, cache_stride, value_stride in reversed(list(zip(sizes, in_cache, in_values, strict=True))):
        if dims and (cache_stride, value_stride) == (dims[-1][0] * dims[-1][1], dims[-1][0] * dims[-1][2]):
            dims[-1] = (dims[-1][0] * size, *dims[-1][1:])
        elif size > 1:
            dims.append((size, cache_stride, value_stride))
    return dict(
        zip(("SIZES", "CACHE_STRIDES", "VALUE_STRIDES"), zip(*dims or [(1, 1, 1)], strict=True), strict=True)
    )


def prepare(a: Append) -> Launch:
    device, bits = device_of(a.cache), BITS[a.cache.element_size()]
    launchers: dict[tuple[Sequence[int], ...], Launcher] = {}

    def launcher_for(layout: tuple[Sequence[int], ...]) -> Launcher:
        width, elements = math.prod(layout[0]), _TILE_BYTES // bits.itemsize
        block = min(triton.next_power_of_2(width), elements)
        tile = dict(WIDTH=width, ROWS=min(elements // block, _MOST_ROWS), BLOCK=block)
        return Launcher(append_kernel, device, constants=_token_layout(*layout) | tile, warps=4)

    def launch(a: Append, results: NoResults, empty: Empty) -> None:
        (pages, page_size, *sizes), (batch, table_width) = a.cache.shape, a.page_table.shape
        if not batch or not a.values.numel() or not pages:
            return
        cache_strides, value_strides, tokens = a.cache.stride(), a.values.stride(), a.values.shape[0]
        if (
            launcher := launchers.get(layout := (tuple(sizes), cache_strides[2:], value_strides[1:]))
        ) is None:
            launcher = launchers[layout] = launcher_for(layout)
        tile = launcher.constants
        launcher.launch(
            (ceil_div(tokens, tile["ROWS"]) * ceil_div(tile["WIDTH"], tile["BLOCK"]), 1),
            cache_ptr=a.cache.view(bits),
            values_ptr=a.values.view(bits),
            offsets_ptr=a.seq_offsets.contiguous(),
            page_table_ptr=a.page_table.contiguous(),
            cache_lengths_ptr=a.cache_lengths.contiguous(),
            targets_ptr=None if a.num_targets is None else a.num_targets.contiguous(),
            tokens=tokens,
            batch=batch,
            table_width=table_width,
            page_count=pages,
            page_size=page_size,
            page_stride=cache_strides[0],
            slot_stride=cache_strides[1],
            token_stride=value_strides[0],
        )

    return launch
