"""Attention's relative bias: each pair of tokens looks it up in a table."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .indexing import add_to_rows, count_up_to, for_long_sums, select_rows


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
    entries, terms = lookup.entries.flatten(), for_long_sums(dbias).reshape(-1)
    return add_to_rows(terms.new_zeros(lookup.table.shape), entries, terms)
