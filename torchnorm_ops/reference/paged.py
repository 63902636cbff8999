"""Attention over a paged cache: each sequence is put together, and its new tokens attend to it."""

import dataclasses
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import internals
from ..meta.hstu.attention import Results
from ..meta.hstu.paged import Attend
from . import attention
from .sequences import counts_of, lengths_and_targets, places


def _with_keys(a: Attend, pages: Tensor, slots: Tensor, order: Tensor) -> Attend:
    """`order` picks the keys from those cached tokens, followed by the new ones."""

    def joined(cache: Tensor, new: Tensor) -> Tensor:
        return torch.cat([cache[pages, slots], new])[order]

    times = None if a.time_cache is None or a.key_times is None else joined(a.time_cache, a.key_times)
    return dataclasses.replace(a, k=joined(a.k_cache, a.k), v=joined(a.v_cache, a.v), key_times=times)


def results(a: Attend) -> Results:
    if internals.is_traced(a.q) and internals.building_aot_package():
        return Results(_padded(a))
    new, targets = lengths_and_targets(a, a.q.shape[0])
    # A sequence without new tokens needs no pages.
    cached = [
        old if count else 0
        for old, count in zip(counts_of("cache_lengths", a.cache_lengths), new, strict=True)
    ]
    pages, slots = places(a.page_table, a.k_cache, [range(length) for length in cached])
    pieces = torch.arange(sum(cached) + sum(new), device=a.q.device).split([*cached, *new])
    by_sequence = itertools.chain.from_iterable(zip(pieces[: len(new)], pieces[len(new) :], strict=True))
    whole = _with_keys(a, pages, slots, torch.cat([pages[:0], *by_sequence]))
    sequences = [
        attention.Sequence(length=old + count, queries=count, targets=min(target, count))
        for old, count, target in zip(cached, new, targets, strict=True)
    ]
    return Results(attention.attend(whole, sequences))


def _padded(a: Attend) -> Tensor:
    """For a graph of ATen ops. As in the kernels, a token without a page adds nothing."""
    (count, size), (batch, width) = a.k_cache.shape[:2], a.page_table.shape
    starts, new = a.seq_offsets[:-1, None].long(), a.seq_offsets.diff()[:, None].long()
    cached = a.cache_lengths[:, None].long().clamp(min=0).clamp(max=width * size)
    i, j = attention.up_to_longest(new), attention.up_to_longest(cached + new)
    page = F.pad(a.page_table, (0, 1), value=-1)[:, (j // size).clamp(max=width)].long()
    is_cached, is_new = (j < cached) & (page >= 0) & (page < count), (j >= cached) & (j < cached + new)
    place = torch.arange(batch, device=j.device)[:, None] * j.shape[0] + j
    order = torch.where(is_new, place.numel() + starts + j - cached, place).flatten()
    slots = (j % size).expand_as(page)
    whole = _with_keys(a, torch.where(is_cached, page, 0).flatten(), slots.flatten(), order)
    targets = 0 if a.num_targets is None else a.num_targets[:, None].minimum(new)
    return attention.attend_padded(
        whole,
        queries=attention.Tokens(cached + i, torch.where(i < new, starts + i + 1, 0)),
        keys=attention.Tokens(j, torch.where(is_cached | is_new, place + 1, 0)),
        history_end=cached + new - targets,
    )
