"""Attention for a package without kernels.

Its graph of ATen ops cannot loop over the batch, and so gives each sequence a padded row. The tokens' rows
count from 1, and are 0 for the padding. Bad values are clamped, so that only their own assertion fails.
"""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import internals
from ..meta.hstu.attention import PER_TOKEN_INPUTS, Forward, Results
from ..meta.hstu.paged import MAX_CACHED, Attend
from .assertions import assert_all
from .attention import NEEDS_DIVISOR, TOO_MANY_QUERIES, Pairs, Tokens, attend_pairs, pairs_of
from .paged import with_keys
from .rows import arithmetic_dtype
from .sequences import assert_sequences, check_sorted, checked_offsets


def _with_zero_row(tensor: Tensor) -> Tensor:
    return F.pad(tensor, (0, 0) * (tensor.dim() - 1) + (1, 0))


def _up_to_longest(lengths: Tensor) -> Tensor:
    # Broadcasting treats sizes 0 and 1 apart, so the compiler has to know that this is neither.
    longest = F.pad(lengths, (0, 0, 0, 1), value=2).max().item()
    internals.check(longest >= 2)
    return torch.arange(longest, device=lengths.device)


def _spans(offsets: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    offsets = offsets.long().clamp(min=0).clamp(max=rows)
    return offsets[:-1, None], offsets.diff()[:, None].clamp(min=0)


def _starts_and_lengths(a: Forward) -> tuple[Tensor, Tensor]:
    assert_sequences(a, a.k.shape[0])
    if a.time_boundaries is not None:
        check_sorted("time_boundaries", a.time_boundaries)
    return _spans(a.seq_offsets, a.k.shape[0])


def _pairs(a: Forward, queries: Tokens, keys: Tokens, history_end: Tensor) -> Pairs:
    per_token = {name: getattr(a, name) for name in PER_TOKEN_INPUTS}
    one_based: dict[str, Any] = {name: _with_zero_row(t) for name, t in per_token.items() if t is not None}
    return pairs_of(
        dataclasses.replace(a, **one_based),
        Tokens(queries.place[:, None, :, None], queries.row[:, None, :, None]),
        Tokens(keys.place, keys.row[:, None, None]),
        history_end[..., None, None],
    )


def _attend(a: Forward, pairs: Pairs, query_rows: Tensor, key_rows: Tensor) -> Results:
    def padded(tensor: Tensor, rows: Tensor) -> Tensor:
        return _with_zero_row(tensor.to(arithmetic_dtype(a.q.dtype)))[rows].transpose(1, 2)

    out = attend_pairs(a, pairs, padded(a.k, key_rows), padded(a.v, key_rows), padded(a.q, query_rows))
    jagged = out.new_zeros((a.q.shape[0] + 1, *a.v.shape[1:])).index_put([query_rows], out.transpose(1, 2))
    scaling = jagged.new_full((), a.scaling_seqlen)
    divisor = torch.where(scaling > 0, scaling, jagged.new_full((), a.max_seq_len))
    assert_all((divisor > 0) | (a.seq_offsets[-1] == 0), NEEDS_DIVISOR)
    return Results(jagged[1:] / divisor.clamp(min=1))


def jagged_results(a: Forward) -> Results:
    starts, lengths = _starts_and_lengths(a)
    j = _up_to_longest(lengths)
    keys = Tokens(j, torch.where(j < lengths, starts + j + 1, 0))
    queries = Tokens(j.expand_as(keys.row), keys.row)
    if a.query_offsets is not None:
        checked_offsets("query_offsets", a.query_offsets, a.q.shape[0])
        first_rows, counts = _spans(a.query_offsets, a.q.shape[0])
        assert_all(counts <= lengths, TOO_MANY_QUERIES)
        i = _up_to_longest(counts)
        queries = Tokens(lengths - counts + i, torch.where(i < counts, first_rows + i + 1, 0))
    elif a.cached:
        rows = torch.arange(1, a.q.shape[0] + 1, device=j.device).view(lengths.shape[0], -1)
        assert_all(lengths >= rows.shape[1], "seq_offsets must give each sequence its new tokens")
        queries = Tokens(lengths - rows.shape[1] + torch.arange(rows.shape[1], device=j.device), rows)
    history_end = lengths if a.num_targets is None else lengths - a.num_targets[:, None]
    return _attend(a, _pairs(a, queries, keys, history_end), queries.row, keys.row)


def paged_results(a: Attend) -> Results:
    (count, size), (batch, width) = a.k_cache.shape[:2], a.page_table.shape
    starts, new = _starts_and_lengths(a)
    given = torch.where(new > 0, a.cache_lengths[:, None].long(), 0)
    cached = given.clamp(0, MAX_CACHED).clamp(max=width * size)
    assert_all(given <= cached, "page_table must have room for the cache_lengths")
    i, j = _up_to_longest(new), _up_to_longest(cached + new)
    page = F.pad(a.page_table, (0, 1), value=-1)[:, (j // size).clamp(max=width)].long()
    has_page, is_new = (j < cached) & (page >= 0) & (page < count), (j >= cached) & (j < cached + new)
    place = torch.arange(batch, device=j.device)[:, None] * j.shape[0] + j
    order = torch.where(is_new, place.numel() + starts + j - cached, place).flatten()
    slots = (j % size).expand_as(page)
    whole = with_keys(a, torch.where(has_page, page, 0).flatten(), slots.flatten(), order)

    targets = 0 if a.num_targets is None else a.num_targets[:, None].minimum(new)
    queries = Tokens(cached + i, torch.where(i < new, starts + i + 1, 0))
    keys = Tokens(j, torch.where(has_page | is_new, place + 1, 0))
    pairs = _pairs(whole, queries, keys, history_end=cached + new - targets)
    seen = (pairs.allowed[:, 0] & (i < new)[..., None]).any(1)
    assert_all(~seen | has_page | (j >= cached), "page_table must name one of the pages")
    return _attend(whole, pairs, queries.row, torch.where(seen, keys.row, 0))
