"""Reading a sequence whose first tokens lie in a paged cache, and whose new ones are jagged.

A token whose page is out of range reads as zeros, and so adds nothing to any sum.
"""

from typing import Any

import triton
import triton.language as tl

from ... import internals
from ...meta.hstu.attention import Forward
from ...meta.hstu.paged import CACHES, Attend
from ..runtime.layout import contiguous
from .buckets import fetch_times
from .jagged import cells_of, padded

# The page size, then every stride of each cache. All are compiled in, since a cache outlives many calls.
_LAYOUT = (
    "PAGE_SIZE",
    *[f"{cache}_{stride}" for cache in "KV" for stride in ("PAGE", "SLOT", "HEAD", "COLUMN")],
    "TIME_PAGE",
    "TIME_SLOT",
)
_NO_PAGES = dict.fromkeys((*[f"{name}_ptr" for name in CACHES], "page_table_ptr", "page_count"))


@triton.constexpr_function
def pages_type():
    """One sequence's row of the page table, the number of its cached tokens, and that of all pages."""
    from collections import namedtuple

    return namedtuple("Pages", "table_ptr cached count")


@triton.constexpr_function
def places_type():
    """Where some tokens lie. A token's slot is the sum of two terms, of which the second stays the same."""
    from collections import namedtuple

    return namedtuple("Places", "is_cached has_page page slot offset")


@triton.jit
def places_of(pages, first, offset, PAGE_SIZE: tl.constexpr, STEP: tl.constexpr):
    """Of the tokens at these offsets in a tile. If no tile can cross a page's end, one lookup serves all."""
    is_cached = offset < pages.cached - first
    if PAGE_SIZE % STEP:
        first, offset = first + offset, tl.zeros_like(offset)
    index = first.to(tl.uint32)
    page = tl.load(pages.table_ptr + index // PAGE_SIZE, first < pages.cached, other=0).to(tl.int64)
    has_page = page.to(tl.uint64) < tl.cast(pages.count, tl.uint64)  # also false below zero
    return places_type()(is_cached, has_page, page, (index % PAGE_SIZE).to(tl.int64), offset.to(tl.int64))


@triton.jit
def load_paged_tile(
    cache_ptr,
    head,
    places,
    new_rows,
    first,
    length,
    PAGE: tl.constexpr,
    SLOT: tl.constexpr,
    HEAD: tl.constexpr,
    COLUMN: tl.constexpr,
    SIZE: tl.constexpr,
):
    """Like `load_tile`. The capitals are the cache's strides, and the head's size."""
    row, column = cells_of(places.is_cached.shape[0], padded(SIZE))
    cached = cache_ptr + head.to(tl.int64) * HEAD + (places.page * PAGE + places.slot * SLOT)
    new = new_rows.pointer + first.to(tl.int64) * new_rows.stride
    pointers = tl.where(
        places.is_cached, cached + places.offset * SLOT, new + row.to(tl.int64) * new_rows.stride
    )
    pointers += column if COLUMN == 1 else tl.where(places.is_cached, column.to(tl.int64) * COLUMN, column)
    inside = tl.where(places.is_cached, places.has_page, row < length - first)
    return tl.load(pointers, inside & (column < SIZE), other=0.0)


@triton.jit
def paged_times(
    cache_ptr,
    places,
    new_ptr,
    index,
    cached,
    length,
    PAGE: tl.constexpr,
    SLOT: tl.constexpr,
    PTX: tl.constexpr,
):
    """A token that is not there reads the nearest new token's."""
    in_cache = cache_ptr + (places.page * PAGE + places.slot * SLOT) + places.offset * SLOT
    new = new_ptr + tl.maximum(tl.minimum(index, length - 1), cached)
    return fetch_times(tl.where(places.is_cached & places.has_page, in_cache, new), PTX)


def page_layout(a: Attend) -> tuple[int, ...]:
    of_times = (0, 0) if a.time_cache is None else a.time_cache.stride()
    sizes = (a.k_cache.shape[1], *a.k_cache.stride(), *a.v_cache.stride(), *of_times)
    return tuple(map(internals.fixed_size, sizes))


def page_constants(layout: tuple[int, ...] | None) -> dict[str, Any]:
    """The forward kernel's arguments that `page_arguments` does not give."""
    return dict.fromkeys(_LAYOUT) | _NO_PAGES if layout is None else dict(zip(_LAYOUT, layout, strict=True))


def page_arguments(a: Forward) -> dict[str, Any]:
    if not isinstance(a, Attend):
        return {}
    return dict(
        k_cache_ptr=a.k_cache,
        v_cache_ptr=a.v_cache,
        time_cache_ptr=a.time_cache,
        page_table_ptr=contiguous(a.page_table),
        page_count=a.k_cache.shape[0],
    )
