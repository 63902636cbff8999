"""Appending new tokens to a paged cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import internals
from ..meta.hstu.paged import BITS, Append
from .indexing import count_up_to
from .sequences import counts_of, lengths_and_targets, places


def write(a: Append) -> None:
    """Checks every token's place before it writes any."""
    new, targets = lengths_and_targets(a, a.values.shape[0])
    kept = [max(count - target, 0) for count, target in zip(new, targets, strict=True)]
    cached = counts_of("cache_lengths", a.cache_lengths)
    pages, slots = places(
        a.page_table, a.cache, [range(old, old + n) for old, n in zip(cached, kept, strict=True)]
    )
    taken, times = (pages * a.cache.shape[1] + slots).unique(return_counts=True)
    if (times > 1).any():
        page = int(taken[times.argmax()]) // a.cache.shape[1]
        raise RuntimeError(f"page_table must give each new token a slot of its own, got page {page} twice")
    rows = [values[:n] for values, n in zip(a.values[: sum(new)].split(new), kept, strict=True)]
    bits = BITS.get(a.cache.element_size(), a.cache.dtype)  # PyTorch cannot index every dtype
    a.cache.view(bits)[pages, slots] = torch.cat([a.values[:0], *rows]).view(bits)


def _put_through_base(view: Tensor, pages: Tensor, slots: Tensor, values: Tensor) -> None:
    """`view[pages, slots] = values`. Inductor would copy a view, such as `kv[:, 0]`, to write to it."""
    base = internals.base_of(view)
    if base is None or base.dtype != view.dtype:
        view[pages, slots] = values
        return
    offset = pages * view.stride(0) + slots * view.stride(1) + view.storage_offset() - base.storage_offset()
    for size, stride in zip(view.shape[2:], view.stride()[2:], strict=True):
        offset = offset[..., None] + torch.arange(size, device=view.device) * stride
    index = [torch.zeros_like(offset)] * base.dim()
    for dim, stride in sorted(enumerate(base.stride()), key=lambda pair: -internals.size_hint(pair[1])):
        if not internals.surely(base.shape[dim] == 1):
            index[dim], offset = offset // stride, offset % stride
    base.index_put_(tuple(index), values)


def write_without_reading_values(a: Append) -> None:
    """For a graph of ATen ops, whose shapes cannot depend on data. As in the kernel, nothing raises.

    A row that must not be written repeats one that must. If there is none, the first slot gets what it holds.
    """
    (count, size), (batch, width) = a.cache.shape[:2], a.page_table.shape
    # One more row and one more sequence, which are padding, so that neither can be empty.
    row, offsets = torch.arange(a.values.shape[0] + 1, device=a.cache.device), a.seq_offsets.long()
    sequence = (count_up_to(offsets, row) - 1).clamp(min=0).clamp(max=batch)
    ends = offsets[1:] if a.num_targets is None else offsets[1:] - a.num_targets.clamp(min=0)
    start, end, cached = (
        offsets[sequence],
        F.pad(ends, (0, 1))[sequence],
        F.pad(a.cache_lengths, (0, 1))[sequence],
    )
    index = cached + row - start
    table = F.pad(a.page_table, (0, 1, 0, 1), value=-1)
    page = table[sequence, (index // size).clamp(min=0).clamp(max=width)].long()
    kept = (row >= start) & (row < end.clamp(max=a.values.shape[0])) & (cached >= 0) & (index >= 0)
    kept &= (page >= 0) & (page < count)
    source = torch.where(kept, row, torch.where(kept, row, row[-1]).min())
    pages, slots = [torch.where(kept, place, 0)[source] for place in (page, index % size)]
    if a.after is not None:  # changes nothing, but makes the write depend on it
        pages = torch.where(a.after.any(), pages, pages)
    _put_through_base(a.cache, pages, slots, torch.cat([a.values.detach(), a.cache[0, :1]])[source])
