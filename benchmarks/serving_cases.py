"""Cases for serving: users with long cached histories, whose new tokens are all targets."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from examples.recommender.bias import TIME_BOUNDARIES

from .case import Case, Workload
from .hstu_cases import HEADS, event_times, offsets_of, randn, uniform

REQUESTS = ((1, 8192, 1), (1, 8192, 256), (1, 16384, 2048), (8, 4096, 256), (256, 1024, 1))
OTHER_REQUESTS = ((1, 1000, 100), (3, 20000, 700), (17, 5000, 40), (40, 3000, 130))
LAYERS = 10  # whose caches are read in turn, so that none stays in the L2 cache


def _in_layers(tensor: Tensor) -> Tensor:
    """All layers hold the same values, so that any two calls can be compared."""
    return torch.stack([tensor] * (LAYERS if tensor.nbytes < 10**8 else 1))


def _biases(keys: int, queries: int) -> dict[str, Tensor]:
    boundaries = torch.tensor(TIME_BOUNDARIES).cuda()
    return dict(
        position_bias=torch.randn(4095).cuda(),
        time_bias=torch.randn(len(boundaries) + 1).cuda(),
        time_boundaries=boundaries,
        key_times=event_times(keys),
        query_times=torch.full((queries,), 2 * 10**9).cuda(),
    )


def contiguous(users: int, cached: int, new: int, size: int = 128, biased: bool = False) -> Workload:
    offsets, turns = offsets_of(torch.full((users,), cached + new)), itertools.count()
    targets = torch.full_like(offsets[1:], new)
    biases = _biases(users * (cached + new), users * new) if biased else {}

    def attend(ops: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        layer = next(turns) % len(k)
        return ops.delta_hstu_mha(cached, size**-0.5, q, k[layer], v[layer], offsets, targets, **biases)

    keys_values = [_in_layers(randn(users * (cached + new), HEADS, size)) for _ in range(2)]
    return Workload(attend, (randn(users * new, HEADS, size), *keys_values), trains=False)


def _page_table(users: int, tokens: int, page_size: int) -> Tensor:
    pages = users * -(-tokens // page_size)
    return torch.randperm(pages, generator=torch.Generator().manual_seed(0)).view(users, -1).int().cuda()


def paged(
    users: int, cached: int, new: int, page_size: int, size: int = 128, biased: bool = False
) -> Workload:
    offsets, turns = offsets_of(torch.full((users,), new)), itertools.count()
    table, lengths = _page_table(users, cached, page_size), torch.full_like(offsets[1:], cached)
    options = dict(num_targets=offsets.diff())
    if biased:
        options |= _biases(users * new, users * new)
        options["time_cache"] = event_times(table.numel() * page_size).view(-1, page_size)

    def attend(ops: Any, q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
        layer = next(turns) % len(k_cache)
        caches = (k_cache[layer], v_cache[layer])
        return ops.paged_hstu_mha(cached, size**-0.5, q, k, v, offsets, *caches, table, lengths, **options)

    caches = [_in_layers(randn(table.numel(), page_size, HEADS, size)) for _ in range(2)]
    return Workload(attend, (*[randn(users * new, HEADS, size) for _ in range(3)], *caches), trains=False)


def appended(users: int, new: int) -> Workload:
    offsets, table = offsets_of(torch.full((users,), new)), _page_table(users, 1000 + new, 32)
    lengths = uniform(users, 1000).cuda()

    def append(ops: Any, cache: Tensor, values: Tensor) -> Tensor:
        ops.append_to_cache(cache, values, offsets, table, lengths)
        return cache

    inputs = (randn(table.numel(), 32, HEADS, 128), randn(users * new, HEADS, 128))
    return Workload(append, inputs, trains=False)


def _case(name: str, make: Callable[..., Workload], *args: int, **options: Any) -> Case:
    return Case(name, functools.partial(make, *args, **options), peers=(), clock="short graph", rounds=3)


def _request(users: int, cached: int, new: int, note: str = "", **options: Any) -> list[Case]:
    name = f"{users}×{cached} + {new}{note}"
    return [
        _case(f"{name}, contiguous", contiguous, users, cached, new, **options),
        *[_case(f"{name}, pages of {size}", paged, users, cached, new, size, **options) for size in (32, 64)],
    ]


SUITES = {
    "serving": [
        *[case for request in (*REQUESTS, *OTHER_REQUESTS) for case in _request(*request)],
        *_request(1, 8192, 256, ", head 64", size=64),
        *_request(1, 8192, 256, ", head 64, both biases", size=64, biased=True),
        *_request(1, 8192, 256, ", both biases", biased=True),
        *[_case(f"append {users}×{new}", appended, users, new) for users, new in ((1, 16), (256, 1024))],
    ]
}
