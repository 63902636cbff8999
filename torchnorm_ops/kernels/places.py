"""Where each new token goes in a paged cache, and the checks of that.

Two tokens must not get one slot. Each swaps its entry of the page table into its slot's word of some scratch
memory, so the second finds the first's. Nothing clears that memory: whatever a token finds counts only if
that entry really does write to the slot.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..meta.common import Empty, Launch
from ..meta.hstu.paged import Append, Place, Places
from .attention.work.checks import MOST_CACHED, capacity
from .common.offsets import check_sequences, clamp, last_up_to
from .runtime.assertions import assert_all
from .runtime.device import device_of
from .runtime.launcher import Launcher, at_least, ceil_div
from .runtime.layout import contiguous

CHECKED = tl.constexpr(128)  # tokens, and as many sequences, for each program
REQUEST_SIZES = ["tokens", "batch", "table_width", "page_count", "page_size"]


@triton.constexpr_function
def request_type():
    from collections import namedtuple

    pointers = "offsets_ptr targets_ptr cache_lengths_ptr page_table_ptr"
    return namedtuple("Request", f"{pointers} tokens batch table_width page_count page_size")


@triton.jit
def kept_rows(request, sequence, given):
    """Where a sequence's rows start, where its targets do, and the number of its cached tokens."""
    start = clamp(tl.load(request.offsets_ptr + sequence, given, other=0), request.tokens)
    end = clamp(tl.load(request.offsets_ptr + sequence + 1, given, other=0), request.tokens)
    if request.targets_ptr is not None:
        end -= clamp(tl.load(request.targets_ptr + sequence, given, other=0), request.tokens)
    cached = tl.load(request.cache_lengths_ptr + sequence, given, other=0)
    return start, tl.where(cached < 0, start, end), clamp(cached, MOST_CACHED)


@triton.jit
def locate(request, row):
    """Whether a row is kept, and has an entry of the table. Then that entry, its page or -1, and its slot."""
    sequence = last_up_to(row, request.batch, request.offsets_ptr)
    start, end, cached = kept_rows(request, sequence, sequence < request.batch)
    kept, index = (row >= start) & (row < end), cached + (row - start)
    fits = index < capacity(request.table_width, request.page_size)
    index = tl.where(kept & fits, index, 0).to(tl.int32)
    entry = sequence.to(tl.int64) * request.table_width + index // request.page_size
    page = tl.load(request.page_table_ptr + entry, kept & fits, other=-1).to(tl.int64)
    page = tl.where((page >= 0) & (page < request.page_count), page, -1)
    return kept, fits, entry, page, index % request.page_size


@triton.jit
def writes_to(request, entry, page, slot, given):
    """Whether a token goes to that page and slot through this entry, which may be any number."""
    given &= (entry >= 0) & (entry < tl.cast(request.batch, tl.int64) * request.table_width)
    width = tl.maximum(tl.cast(request.table_width, tl.int32), 1)
    names_it = tl.load(request.page_table_ptr + entry, given, other=-1) == page
    start, end, cached = kept_rows(request, entry // width, given)
    index = (entry % width).to(tl.int64) * request.page_size + slot
    return given & names_it & (index >= cached) & (index < cached + end - start)


@triton.jit
def check_request(request, program, claims_ptr, places_ptr, armed):
    """That program's share. With a `places_ptr`, it also stores where its tokens go."""
    own = program.to(tl.int64) * CHECKED + tl.arange(0, CHECKED)
    kept, fits, entry, page, slot = locate(request, own)
    place = tl.where(page >= 0, page * request.page_size + slot, -1)
    if places_ptr is not None:
        tl.store(places_ptr + own, place, own < request.tokens)
        tl.debug_barrier()
        # Read back, or Inductor would take the claim below for a write to all that its address came from.
        place = tl.load(places_ptr + own, own < request.tokens, other=-1)
    # With a narrower scope, Triton 3.8 picks an instruction that AMD does not have.
    rival = tl.atomic_xchg(claims_ptr + place, entry.to(tl.int32), place >= 0, sem="relaxed", scope="sys")
    check_sequences(
        request.offsets_ptr,
        request.targets_ptr,
        request.cache_lengths_ptr,
        own,
        request.batch,
        request.tokens,
        armed,
    )
    assert_all(~kept | fits, armed, "page_table must have room for the cache_lengths and the new tokens")
    assert_all(~kept | (page >= 0), armed, "page_table must name one of the pages")
    is_taken = writes_to(request, rival, page, slot, (place >= 0) & (rival != entry))
    assert_all(~is_taken, armed, "page_table must give each new token a slot of its own")


@triton.jit(do_not_specialize=REQUEST_SIZES)
def place_tokens(
    offsets_ptr,
    targets_ptr,
    cache_lengths_ptr,
    page_table_ptr,
    claims_ptr,
    places_ptr,
    tokens,
    batch,
    table_width,
    page_count,
    page_size,
    armed,
):
    """places[row] = page·page_size + slot, or -1 for a target or the padding."""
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
    check_request(request, tl.program_id(0), claims_ptr, places_ptr, armed)


def request_arguments(
    a: Append | Place, empty: Empty, tokens: int, page_count: int, page_size: int
) -> tuple[int, dict[str, Any]]:
    """The number of programs that check a request, and their arguments."""
    batch, table_width = a.page_table.shape
    return ceil_div(at_least(tokens, batch + 1), CHECKED.value), dict(
        offsets_ptr=contiguous(a.seq_offsets),
        targets_ptr=contiguous(a.num_targets),
        cache_lengths_ptr=contiguous(a.cache_lengths),
        page_table_ptr=contiguous(a.page_table),
        claims_ptr=empty((page_count, page_size), torch.int32),
        tokens=tokens,
        batch=batch,
        table_width=table_width,
        page_count=page_count,
        page_size=page_size,
    )


def prepare(a: Place) -> Launch:
    launcher = Launcher(place_tokens, device_of(a.seq_offsets), constants={}, warps=4, asserts=True)

    def launch(a: Place, results: Places, empty: Empty) -> None:
        programs, arguments = request_arguments(a, empty, a.tokens, a.page_count, a.page_size)
        launcher.launch((programs, 1), places_ptr=results.places, **arguments)

    return launch
