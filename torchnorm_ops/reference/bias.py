"""Attention's relative bias: each pair of tokens looks it up in a table."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .indexing import count_up_to, select_rows


class Lookup(NamedTuple):
    table: Tensor
    entries: Tensor  # one for each query and key


def time_buckets(a: Any, query_rows: Tensor, key_rows: Tensor) -> Tensor:
    difference = a.query_times[query_rows] - a.key_times[key_rows]
    gap = difference.clamp(min=-torch.iinfo(torch.int64).max).abs()  # the least int64 has no opposite
    return count_up_to(a.time_boundaries, gap)


def look_up(lookup: Lookup, dtype: torch.dtype) -> Tensor:
    return select_rows(lookup.table.to(dtype), lookup.entries.flatten()).view(lookup.entries.shape)


def table_gradient(lookup: Lookup, dbias: Tensor) -> Tensor:
    """In float64 where there is one, since an entry's terms are added one by one, and may be millions."""
    entries, terms = lookup.entries.flatten(), (dbias if dbias.is_mps else dbias.double()).reshape(-1)
    zeros = terms.new_zeros(lookup.table.shape)
    if terms.is_cpu:  # to be repeatable, as in `select_rows`
        return zeros.index_add(0, entries, terms)
    return zeros.index_put([entries], terms, accumulate=True)
