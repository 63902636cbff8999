"""Reading a sequence whose first tokens lie in a paged cache, and whose new ones are jagged.

A token whose page is out of range reads as zeros. The plan has checked that no query sees it.
"""

from typing import Any

import triton
import triton.language as tl

from .... import internals
from ....meta.hstu.attention import Forward
from ....meta.hstu.paged import CACHES, Attend
from ...runtime.layout import contiguous
from ..tile.jagged import cells_of

# The page size, then every stride of each cache. All are compiled in, since a cache outlives many calls.
_LAYOUT = (
    "PAGE_SIZE",
    *[f"{cache}_{stride}" for cache in "KV" for stride in ("PAGE", "SLOT", "HEAD", "COLUMN")],
    "TIME_PAGE",
    "TIME_SLOT",
)
_NO_PAGES = dict.fromkeys((*[f"{name}_ptr" for name in CACHES], "page_table_ptr", "page_count"))
MOST_LOOKUPS = tl.constexpr(4)  # of single pages for a tile


@triton.constexpr_function
def pages_type():
    """One sequence's row of the page table, the number of its cached tokens, and that of all pages."""
    from collections import namedtuple

    return namedtuple("Pages", "table_ptr cached count")


@triton.constexpr_function
def cache_type():
    """A cache and its four strides."""
    from collections import namedtuple

    return namedtuple("Cache", "pointer page slot head column")


@triton.constexpr_function
def places_type():
    """Where some tokens lie. A token's slot is the sum of two terms, of which the second stays the same."""
    from collections import namedtuple

    return namedtuple("Places", "is_cached has_page page slot offset")


@triton.jit
def page_at(pages, index, PAGE_SIZE: tl.constexpr):
    """Below zero if it is out of range."""
    page = tl.load(pages.table_ptr + index.to(tl.uint32) // PAGE_SIZE, index < pages.cached, other=0)
    return tl.where(page < pages.count, page, -1)


@triton.jit
def places_of(pages, first, offset, PAGE_SIZE: tl.constexpr, STEP: tl.constexpr):
    """Of the tokens at these offsets in a tile. Each has a lookup of its own only for an odd size of page."""
    is_cached = offset < pages.cached - first
    if PAGE_SIZE % STEP == 0:
        page, slot = page_at(pages, first, PAGE_SIZE), first.to(tl.uint32) % PAGE_SIZE
    elif STEP % PAGE_SIZE == 0 and STEP // PAGE_SIZE <= MOST_LOOKUPS:
        page, slot = page_at(pages, first, PAGE_SIZE), tl.zeros_like(first)
        for later in tl.static_range(PAGE_SIZE, STEP, PAGE_SIZE):
            page = tl.where(offset < later, page, page_at(pages, first + later, PAGE_SIZE))
        offset %= PAGE_SIZE
    else:
        page, slot = page_at(pages, first + offset, PAGE_SIZE), (first + offset).to(tl.uint32) % PAGE_SIZE
        offset = tl.zeros_like(offset)
    return places_type()(is_cached, page >= 0, page.to(tl.int64), slot.to(tl.int64), offset.to(tl.int64))


@triton.jit
def load_paged_tile(
    cache,
    head,
    places,
    new_rows,
    first,
    length,
    COLUMNS: tl.constexpr,
    SIZE: tl.constexpr,
    ALL_CACHED: tl.constexpr,
    PTX: tl.constexpr,
):
    """As `load_tile` does. Triton 3.6 for AMD cannot choose between two tensors' pointers."""
    row, column = cells_of(places.is_cached.shape[0], COLUMNS)
    start = cache.pointer + head.to(tl.int64) * cache.head
    start += places.page * cache.page + places.slot * cache.slot
    down, across = places.offset * cache.slot, column.to(tl.int64) * cache.column
    if ALL_CACHED:
        tile = tl.load(start + (down + across), places.has_page & (column < SIZE), other=0.0)
    else:
        new = new_rows.pointer + first.to(tl.int64) * new_rows.stride + row.to(tl.int64) * new_rows.stride
        inside = tl.where(places.is_cached, places.has_page, row < length - first) & (column < SIZE)
        if PTX:
            rows = tl.where(places.is_cached, start + down, new)
            tile = tl.load(rows + tl.where(places.is_cached, across, column), inside, other=0.0)
        else:
            old = tl.load(start + (down + across), inside & places.is_cached, other=0.0)
            tile = tl.where(
                places.is_cached, old, tl.load(new + column, inside & ~places.is_cached, other=0.0)
            )
    return tile


@triton.jit
def paged_times(cache, places, new_ptr, index, cached, length, PTX: tl.constexpr):
    """A token that is not there reads the nearest new token's."""
    old = cache.pointer + (places.page * cache.page + places.slot * cache.slot) + places.offset * cache.slot
    new, is_old = (
        new_ptr + tl.maximum(tl.minimum(index, length - 1), cached),
        places.is_cached & places.has_page,
    )
    if PTX:  # for the reason in `time_at`
        addresses = tl.where(is_old, old, new).to(tl.int64)
        times = tl.inline_asm_elementwise(
            "ld.global.nc.b64 $0, [$1];", "=l,l", [addresses], tl.int64, is_pure=True, pack=1
        )
    else:
        times = tl.where(is_old, tl.load(old, is_old, other=0), tl.load(new))
    return times


def page_layout(a: Attend) -> tuple[int, ...]:
    of_times = (0, 0) if a.time_cache is None else a.time_cache.stride()
    sizes = (a.k_cache.shape[1], *a.k_cache.stride(), *a.v_cache.stride(), *of_times)
    return tuple(map(internals.fixed_size, sizes))


def page_constants(layout: tuple[int, ...] | None) -> dict[str, Any]:
    """The forward kernel's arguments that `page_arguments` does not give."""
    return dict.fromkeys(_LAYOUT) | _NO_PAGES if layout is None else dict(zip(_LAYOUT, layout, strict=True))


def hides_pages(a: Forward) -> bool:
    """Whether the mask can hide pages from all queries, so that a server may reuse them."""
    return isinstance(a, Attend) and (bool(a.max_attn_len) or a.key_ranges is not None)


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
