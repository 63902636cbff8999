"""Appending new tokens to a paged cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import internals
from ..meta.common import as_bits
from ..meta.hstu.paged import MAX_CACHED, Append, Place, Places
from .assertions import assert_all
from .sequences import (
    assert_sequences,
    check_room,
    counts_of,
    lengths_and_targets,
    pages_and_slots,
    sequences_of_rows,
)


def traced_places(a: Place) -> Places:
    """For a graph of ATen ops, whose shapes cannot depend on data."""
    assert_sequences(a, a.tokens)
    width, size, offsets = a.page_table.shape[1], a.page_size, a.seq_offsets.long()
    row, sequence, _ = sequences_of_rows(offsets, a.tokens)
    ends = offsets[1:] if a.num_targets is None else offsets[1:] - a.num_targets
    kept = row < F.pad(ends, (0, 1))[sequence]
    index = F.pad(a.cache_lengths.long(), (0, 1))[sequence] + row - offsets[sequence]
    fits = (index >= 0) & (index < width * size) & (index < MAX_CACHED)
    assert_all(~kept | fits, "page_table must have room for the cache_lengths and the new tokens")
    table = F.pad(a.page_table, (0, 1, 0, 1), value=-1)
    page = table[sequence, (index // size).clamp(min=0).clamp(max=width)].long()
    has_page = (page >= 0) & (page < a.page_count)
    assert_all(~(kept & fits) | has_page, "page_table must name one of the pages")
    places = torch.where(kept & has_page, page * size + index % size, -1)
    claims = row.new_empty(a.page_count * size + 1).index_put([places], row)
    assert_all(
        (places < 0) | (claims[places] == row), "page_table must give each new token a slot of its own"
    )
    return Places(places)


def places(a: Place) -> Places:
    (new, targets), device = lengths_and_targets(a, a.tokens), a.seq_offsets.device
    rows, indices, start = [torch.arange(0, device=device)], [], 0
    for sequence, cached in enumerate(counts_of("cache_lengths", a.cache_lengths)):
        if kept := max(new[sequence] - targets[sequence], 0):
            check_room(a.page_table, a.page_size, sequence, cached + kept)
        rows.append(start + torch.arange(kept, device=device))
        indices.append(cached + torch.arange(kept, device=device))
        start += new[sequence]
    pages, slots = pages_and_slots(a.page_table, a.page_count, a.page_size, indices)
    taken, times = (found := pages * a.page_size + slots).unique(return_counts=True)
    if (times > 1).any():
        page = int(taken[times.argmax()]) // a.page_size
        raise RuntimeError(f"page_table must give each new token a slot of its own, got page {page} twice")
    return Places(found.new_full((a.tokens,), -1).index_put([torch.cat(rows)], found))


def write(a: Append) -> None:
    """Checks every token's place before it writes any."""
    (found,), size = places(Place.of(a)), a.cache.shape[1]
    kept = found >= 0
    # PyTorch cannot index every dtype.
    as_bits(a.cache)[found[kept] // size, found[kept] % size] = as_bits(a.values)[kept]


def _put_through_base(view: Tensor, pages: Tensor, slots: Tensor, values: Tensor) -> None:
    """`view[pages, slots] = values`. Inductor would copy a view, such as `kv[:, 0]`, to write to it."""
    base = internals.base_of(view)
    if base is None or base.dtype != view.dtype:
        view[pages, slots] = values
        return
    strides, start, base_strides = internals.place_in_base(view, base)
    offset = pages * strides[0] + slots * strides[1] + start
    for size, stride in zip(view.shape[2:], strides[2:], strict=True):
        offset = offset[..., None] + torch.arange(size, device=view.device) * stride
    index = [torch.zeros_like(offset)] * base.dim()
    for dim, stride in sorted(enumerate(base_strides), key=lambda pair: -internals.size_hint(pair[1])):
        if not internals.surely(base.shape[dim] == 1):
            index[dim], offset = offset // stride, offset % stride
    base.index_put_(tuple(index), values)


def write_to_places(a: Append, places: Tensor) -> None:
    """For a graph of ATen ops, whose shapes cannot depend on data.

    A row that must not be written repeats one that must. If there is none, the first slot gets what it holds.
    """
    places = F.pad(places, (0, 1), value=-1)  # one more row, so that there is one
    row, kept, size = torch.arange(places.shape[0], device=places.device), places >= 0, a.cache.shape[1]
    source = torch.where(kept, row, torch.where(kept, row, row[-1]).min())
    place = places.clamp(min=0)[source]
    pages, slots = place // size, place % size
    if a.after is not None:  # changes nothing, but makes the write depend on it
        pages = torch.where(a.after.any(), pages, pages)
    _put_through_base(a.cache, pages, slots, torch.cat([a.values.detach(), a.cache[0, :1]])[source])
