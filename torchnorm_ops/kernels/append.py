"""Copying new tokens into a paged cache. Inductor never traces this kernel, so it may take tuples."""

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from ..meta.common import Empty, Launch
from ..meta.hstu.paged import Append, NoResults
from .places import REQUEST_SIZES, check_request, locate, request_arguments, request_type
from .runtime.device import device_of
from .runtime.launcher import Launcher, ceil_div
from .runtime.layout import copyable
from .runtime.overlap import can_overlap, let_next_kernel_start, wait_for_last_kernel

_TILE_BYTES = 4096
_MOST_ROWS = 128
_MOST_LAYOUTS = 4  # of the values, that a prepared call compiles in. It copies values with any other.


@triton.jit
def offset_of(element, SIZES: tl.constexpr, STRIDES: tl.constexpr):
    """Of an element of a token. The dimensions run from the last to the first."""
    offset = tl.zeros(element.shape, tl.int64)
    for dim in tl.static_range(len(SIZES) - 1):
        offset += (element % SIZES[dim]).to(tl.int64) * STRIDES[dim]
        element //= SIZES[dim]
    return offset + element.to(tl.int64) * STRIDES[len(SIZES) - 1]


@triton.jit(do_not_specialize=[*REQUEST_SIZES, "checkers"])
def append_kernel(
    cache_ptr,
    values_ptr,
    offsets_ptr,
    targets_ptr,
    cache_lengths_ptr,
    page_table_ptr,
    claims_ptr,
    tokens,
    batch,
    table_width,
    page_count,
    page_size,
    page_stride,
    slot_stride,
    token_stride,
    checkers,
    armed,
    SIZES: tl.constexpr,
    CACHE_STRIDES: tl.constexpr,
    VALUE_STRIDES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """cache[page, slot] = values[row], for each row that is no target or padding.

    The first `checkers` programs only check the request.
    """
    let_next_kernel_start(OVERLAP)
    wait_for_last_kernel(OVERLAP)
    request = request_type()(
        offsets_ptr,
        targets_ptr,
        cache_lengths_ptr,
        page_table_ptr,
        tokens,
        batch,
        table_width,
        page_count,
        page_size,
    )
    tile = tl.program_id(0) - checkers
    if tile < 0:
        check_request(request, tl.program_id(0), claims_ptr, None, armed)
        return
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tile // CHUNKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    element = tile % CHUNKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    source = values_ptr + row * token_stride + offset_of(element, SIZES, VALUE_STRIDES)
    values = tl.load(source, (row < tokens) & (element < WIDTH))
    _, _, _, page, slot = locate(request, row)
    target = cache_ptr + page * page_stride + slot.to(tl.int64) * slot_stride
    tl.store(target + offset_of(element, SIZES, CACHE_STRIDES), values, (page >= 0) & (element < WIDTH))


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
    device, elements = device_of(a.cache), _TILE_BYTES // a.cache.element_size()
    overlap = can_overlap(device)
    launchers: dict[tuple[Sequence[int], ...], Launcher] = {}

    def launcher_for(layout: tuple[Sequence[int], ...]) -> Launcher:
        width = max(math.prod(layout[0]), 1)
        block = min(triton.next_power_of_2(width), elements)
        tile = dict(WIDTH=width, ROWS=min(elements // block, _MOST_ROWS), BLOCK=block)
        constants = dict(_token_layout(*layout), **tile, OVERLAP=overlap)
        return Launcher(
            append_kernel, device, constants=constants, warps=4, starts_early=overlap, asserts=True
        )

    def launch(a: Append, results: NoResults, empty: Empty) -> None:
        (pages, page_size, *sizes), cache_strides = a.cache.shape, a.cache.stride()
        values, in_cache = copyable(a.values), (tuple(sizes), cache_strides[2:])
        if len(launchers) >= _MOST_LAYOUTS and (*in_cache, values.stride()[1:]) not in launchers:
            values = empty(values.shape, values.dtype).copy_(values)
        tokens, strides = values.shape[0], values.stride()
        if (launcher := launchers.get(layout := (*in_cache, strides[1:]))) is None:
            launcher = launchers[layout] = launcher_for(layout)
        tile = launcher.constants
        tiles = 0 if 0 in sizes else ceil_div(tokens, tile["ROWS"]) * ceil_div(tile["WIDTH"], tile["BLOCK"])
        checkers, request = request_arguments(a, empty, tokens, pages, page_size)
        launcher.launch(
            (checkers + tiles, 1),
            cache_ptr=copyable(a.cache),
            values_ptr=values,
            page_stride=cache_strides[0],
            slot_stride=cache_strides[1],
            token_stride=strides[0],
            checkers=checkers,
            **request,
        )

    return launch
