"""Checking the values that describe a batch, by the rules of `reference/sequences.py`.

Programs of their own do this, in a small kernel that runs anyway, so nothing waits for it.
"""

import triton
import triton.language as tl

from ....meta.hstu.paged import MAX_CACHED
from ...common.offsets import bounds_of, check_bounds, clamp
from ...runtime.assertions import assert_all
from ..tile.mask import rule_type, run_of_keys

AT_ONCE = tl.constexpr(512)  # entries of a page table, or queries
MOST_CACHED = tl.constexpr(MAX_CACHED)


@triton.jit
def capacity(table_width, page_size):
    """The tokens that a row of a page table has room for."""
    return tl.minimum(tl.cast(table_width, tl.int64) * page_size, MOST_CACHED)


@triton.jit
def check_divisor(counts, max_seq_len, scaling_seqlen, armed):
    """Here and in the next, `counts` are the sequences' numbers of rows."""
    has_divisor = (max_seq_len > 0) | (scaling_seqlen > 0)
    assert_all(has_divisor | (counts == 0), armed, "max_seq_len or scaling_seqlen must be at least 1")


@triton.jit
def check_queries(counts, query_offsets_ptr, last_rows, sequence, batch, query_rows, armed):
    if query_offsets_ptr is not None:
        start, end = bounds_of(query_offsets_ptr, sequence, batch)
        check_bounds(start, end, sequence, batch, query_rows, armed, "query_offsets")
        fits = end - start <= counts
        assert_all(fits, armed, "query_offsets must give no sequence more queries than tokens")
    elif last_rows is not None:
        fits = (sequence >= batch) | (counts >= last_rows)
        assert_all(fits, armed, "seq_offsets must give each sequence its new tokens")


@triton.jit
def check_unseen(low, high, rule, cached, key_ranges_ptr, ranges, armed):
    """That none of a sequence's new tokens sees the cached ones from `low` up to `high`."""
    for first in range(cached, rule.length, AT_ONCE):
        i = first + tl.arange(0, AT_ONCE)
        is_query = i < rule.length
        start, end = run_of_keys(i, rule, CAUSAL=True)
        start, end = tl.maximum(low, start), tl.minimum(high, end)
        sees = start < end
        if key_ranges_ptr is not None:
            in_a_range = tl.zeros_like(sees)
            for index in range(ranges):
                pair = key_ranges_ptr + 2 * ((i - cached).to(tl.int64) * ranges + index)
                its_start, its_end = tl.load(pair, is_query, other=0), tl.load(pair + 1, is_query, other=0)
                in_a_range |= tl.maximum(start, its_start) < tl.minimum(end, its_end)
            sees = in_a_range
        assert_all(~(is_query & sees), armed, "page_table must name one of the pages")


@triton.jit
def check_pages(table_ptr, page_size, page_count, rule, cached, key_ranges_ptr, ranges, armed):
    """One sequence's row of the page table. No query may see a run of entries that name no page."""
    entries, size = tl.cdiv(cached, page_size).to(tl.int32), tl.cast(page_size, tl.int64)
    for first in range(0, entries, AT_ONCE):
        entry, after = first + tl.arange(0, AT_ONCE), first + AT_ONCE
        page = tl.load(table_ptr + entry, entry < entries, other=0)
        missing = (entry < entries) & ((page < 0) | (page >= page_count))
        low = tl.min(tl.where(missing, entry, after))
        while low < after:
            high = tl.min(tl.where(~missing & (entry > low), entry, after))
            check_unseen(
                low * size, tl.minimum(high * size, cached), rule, cached, key_ranges_ptr, ranges, armed
            )
            low = tl.min(tl.where(missing & (entry > high), entry, after))


@triton.jit
def check_paged_sequence(
    sequence,
    offsets_ptr,
    targets_ptr,
    cache_lengths_ptr,
    page_table_ptr,
    key_ranges_ptr,
    tokens,
    table_width,
    page_size,
    page_count,
    ranges,
    context,
    window,
    full,
    armed,
):
    first_row = clamp(tl.load(offsets_ptr + sequence), tokens)
    new = clamp(tl.load(offsets_ptr + sequence + 1), tokens) - first_row
    cached = clamp(tl.load(cache_lengths_ptr + sequence), MOST_CACHED + 1)
    targets = None if targets_ptr is None else clamp(tl.load(targets_ptr + sequence), new)
    room = capacity(table_width, page_size)
    assert_all((new <= 0) | (cached <= room), armed, "page_table must have room for the cache_lengths")
    cached = tl.where(new > 0, tl.minimum(cached, room), 0)
    check_pages(
        page_table_ptr + sequence.to(tl.int64) * table_width,
        page_size,
        page_count,
        rule_type()(cached + new, targets, context, window, full),
        cached,
        None if key_ranges_ptr is None else key_ranges_ptr + 2 * first_row * ranges,
        ranges,
        armed,
    )
