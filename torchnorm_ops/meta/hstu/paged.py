"""Serving from a paged cache: attention over it, and appending to it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...internals import surely
from ..checks import INDICES, check_at_least, check_dense, check_operand, check_rank, check_shape, require
from ..common import Empty, Mutated, PerRow, SymInt
from . import attention

CACHES = ("k_cache", "v_cache", "time_cache")
MAX_CACHED = 2**30  # tokens of a sequence, so that sums with an index fit 32 bits


@dataclass(slots=True, kw_only=True)
class Attend(attention.Forward):
    """q, k, v and `seq_offsets` hold only the new tokens."""

    k_cache: Tensor
    v_cache: Tensor
    page_table: PerRow
    cache_lengths: PerRow
    time_cache: PerRow | None = None
    # These are fixed, and so no part of the schema.
    max_seq_len: SymInt = field(default=1, init=False)
    causal: bool = field(default=True, init=False)
    cached: bool = field(default=False, init=False)
    query_offsets: None = field(default=None, init=False)


@dataclass(slots=True)
class Append:
    values: PerRow
    cache: Mutated
    seq_offsets: PerRow
    page_table: PerRow
    cache_lengths: PerRow
    num_targets: PerRow | None = None
    after: PerRow | None = None  # is never read: it only keeps a compiler from starting the write earlier


class NoResults(NamedTuple):
    pass


@dataclass(slots=True)
class Place:
    """An `Append`, with only the sizes of its values and its cache."""

    seq_offsets: PerRow
    page_table: PerRow
    cache_lengths: PerRow
    num_targets: PerRow | None
    tokens: SymInt
    page_count: SymInt
    page_size: SymInt

    @classmethod
    def of(cls, a: Append) -> "Place":
        (page_count, page_size), tokens = a.cache.shape[:2], a.values.shape[0]
        return cls(a.seq_offsets, a.page_table, a.cache_lengths, a.num_targets, tokens, page_count, page_size)


class Places(NamedTuple):
    places: Tensor  # for each row: page·page_size + slot, or -1 for a target or the padding


def is_serving(a: attention.Forward) -> bool:
    """Whether only each sequence's last tokens are queries."""
    return a.cached or isinstance(a, Attend)


def _check_page_table(a: Any, device: torch.device) -> None:
    check_operand("page_table", a.page_table, device, INDICES)
    check_rank("page_table", a.page_table, 2, "[batch, most pages]")
    check_operand("cache_lengths", a.cache_lengths, device, INDICES)


def _check_batch(a: Any) -> None:
    batch = attention.batch_size(a)
    check_shape("page_table", a.page_table, (batch, a.page_table.shape[1]))
    check_shape("cache_lengths", a.cache_lengths, (batch,))


def check_attend(a: Attend) -> None:
    attention.check(a)
    device = a.q.device
    for name, cache in (("k_cache", a.k_cache), ("v_cache", a.v_cache)):
        check_operand(name, cache, device, (a.q.dtype,))
        check_rank(name, cache, 4, "[pages, page size, heads, head size]")
    _check_page_table(a, device)
    if a.time_bias is None and a.time_cache is not None:
        raise RuntimeError("time_bias must be given with time_cache, got None")
    if a.time_bias is not None and a.time_cache is None:
        raise RuntimeError("time_cache must be given with time_bias, got None")
    check_operand("time_cache", a.time_cache, device, (torch.int64,))


def allocate_attend(a: Attend, empty: Empty) -> attention.Results:
    results = attention.allocate(a, empty)
    pages, size, _, _ = a.k_cache.shape
    check_at_least("the page size of k_cache", size, 1)
    check_shape("k_cache", a.k_cache, (pages, size, *a.k.shape[1:]))
    check_shape("v_cache", a.v_cache, (pages, size, *a.v.shape[1:]))
    if a.time_cache is not None:
        check_shape("time_cache", a.time_cache, (pages, size))
    _check_batch(a)
    check_at_least("scaling_seqlen", a.scaling_seqlen, 1)
    return results


def check_append(a: Append) -> None:
    check_dense("cache", a.cache)
    if a.cache.dim() < 2:
        raise RuntimeError(f"cache must have shape [pages, page size, ...], got {list(a.cache.shape)}")
    device = a.cache.device
    check_operand("values", a.values, device, (a.cache.dtype,))
    check_rank("values", a.values, a.cache.dim() - 1, f"{['tokens', *a.cache.shape[2:]]}".replace("'", ""))
    attention.check_sequences(a, device)
    _check_page_table(a, device)


def allocate_append(a: Append, empty: Empty) -> NoResults:
    shape, strides = a.cache.shape, a.cache.stride()
    check_at_least("the page size of cache", shape[1], 1)
    check_shape("values", a.values, (a.values.shape[0], *shape[2:]))
    for size, stride in zip(shape, strides, strict=True):
        if surely(stride == 0):
            require(size <= 1, lambda: f"cache must not be expanded, got the strides {list(strides)}")
    _check_batch(a)
    return NoResults()


def allocate_places(a: Place, empty: Empty) -> Places:
    return Places(empty((a.tokens,), torch.int64))
