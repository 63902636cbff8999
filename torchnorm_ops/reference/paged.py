"""Attention over a paged cache: each sequence is put together, and its new tokens attend to it."""

import dataclasses
import itertools

import torch
from torch import Tensor

from .. import internals
from ..meta.hstu.attention import Results
from ..meta.hstu.paged import Attend
from . import attention
from .sequences import check_room, counts_of, lengths_and_targets, pages_and_slots


def with_keys(a: Attend, pages: Tensor, slots: Tensor, order: Tensor) -> Attend:
    """`order` picks the keys from those cached tokens, followed by the new ones."""

    def joined(cache: Tensor, new: Tensor) -> Tensor:
        return torch.cat([cache[pages, slots], new])[order]

    times = None if a.time_cache is None or a.key_times is None else joined(a.time_cache, a.key_times)
    return dataclasses.replace(a, k=joined(a.k_cache, a.k), v=joined(a.v_cache, a.v), key_times=times)


def _seen(a: Attend, sequence: attention.Sequence, first_row: int) -> Tensor:
    """The indices of the cached tokens that some new one sees. Under `vmap`, in any sample."""
    cached = sequence.length - sequence.queries
    new, j = (
        torch.arange(sequence.queries, device=a.q.device)[:, None],
        torch.arange(cached, device=a.q.device),
    )
    queries = attention.Tokens(cached + new, first_row + new)
    is_seen = attention.mask(a, queries, j, sequence.length - sequence.targets).any(0)
    indices = internals.under_transforms(torch.where(is_seen, j, -1)).unique()
    return indices[indices >= 0]


def results(a: Attend) -> Results:
    (new, targets), (count, size) = lengths_and_targets(a, a.q.shape[0]), a.k_cache.shape[:2]
    sequences, seen, first_rows = [], [], [0, *itertools.accumulate(new)]
    for index, cached in enumerate(counts_of("cache_lengths", a.cache_lengths)):
        cached = cached if new[index] else 0  # a sequence without new tokens needs no pages
        check_room(a.page_table, size, index, cached)
        sequences.append(attention.Sequence(cached + new[index], new[index], min(targets[index], new[index])))
        seen.append(_seen(a, sequences[-1], first_rows[index]))
    pages, slots = pages_and_slots(a.page_table, count, size, seen)

    order, places = [pages[:0]], torch.arange(len(pages), device=a.q.device).split([len(its) for its in seen])
    for (length, queries, _), its_seen, its_places, first_row in zip(
        sequences, seen, places, first_rows, strict=False
    ):
        # The first new token stands in for those that none sees, whose pages may hold anything.
        new_rows = torch.arange(queries - length, queries, device=a.q.device).clamp(min=0) + first_row
        order.append((len(pages) + new_rows).index_put([its_seen], its_places))
    return Results(attention.attend(with_keys(a, pages, slots, torch.cat(order)), sequences))
