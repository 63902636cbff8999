"""Cases for jagged attention. All have 4 heads, and most are in bf16."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from examples import context_parallel
from examples.masks import grouped_target_ranges, semi_local_ranges
from examples.recommender.bias import TIME_BOUNDARIES

from .case import Case, Workload

HEADS = 4
randn = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")


def uniform(batch: int, longest: int) -> Tensor:
    return torch.randint(longest // 2, longest + 1, (batch,), generator=torch.Generator().manual_seed(0))


def skewed() -> Tensor:
    """A power law, as users' histories follow."""
    draws = torch.rand(1024, generator=torch.Generator().manual_seed(0))
    return (16 * (1 - draws) ** -1.25).clamp(max=4096).long()


def few_long() -> Tensor:
    lengths = uniform(2048, 128)
    lengths[511::512] = 8192
    return lengths


def offsets_of(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0)).cuda()


def attention(lengths: Tensor, size: int, targets: int = 0, **mask: Any) -> Workload:
    offsets, longest = offsets_of(lengths), int(lengths.max())
    options: dict[str, Any] = (
        {**mask, "num_targets": torch.full_like(offsets[1:], targets)} if targets else mask
    )
    inputs = [randn(int(lengths.sum()), HEADS, size) for _ in range(3)]

    def attend(ops: Any, *qkv: Tensor) -> Tensor:
        if qkv[0].dtype == torch.float64 and longest > 8192:  # the check holds each head's square of scores
            heads = zip(*(tensor.split(1, dim=1) for tensor in qkv), strict=True)
            return torch.cat([ops.hstu_mha(longest, size**-0.5, *h, offsets, **options) for h in heads], 1)
        return ops.hstu_mha(longest, size**-0.5, *qkv, offsets, **options)

    return Workload(
        attend,
        inputs,
        (4 * inputs[0].nbytes, 7 * inputs[0].nbytes),
        None if "max_attn_len" in mask else 2 * HEADS * size * int(lengths.square().sum()),
    )


def float32_attention(lengths: Tensor, size: int, precision: str) -> Workload:
    narrow = attention(lengths, size)
    inputs = [torch.randn_like(tensor, dtype=torch.float32) for tensor in narrow.inputs]
    return Workload(narrow.call, inputs, flops=narrow.flops, precision=precision)


def event_times(count: int) -> Tensor:
    """The seconds between events are log-normal, with a median of 7 minutes."""
    draws = torch.randn(count, generator=torch.Generator().manual_seed(0))
    return (10**9 + (6 + 3 * draws).exp().long().cumsum(0)).cuda()


def with_biases(lengths: Tensor, size: int, longest: int, frozen: bool = False) -> Workload:
    """The paper's two."""
    unbiased, offsets = attention(lengths, size), offsets_of(lengths)
    times = event_times(int(lengths.sum()) + 1)
    boundaries = torch.tensor(TIME_BOUNDARIES).cuda()
    tables = [torch.randn(entries, device="cuda") for entries in (2 * longest - 1, len(boundaries) + 1)]

    def attend(ops: Any, q: Tensor, k: Tensor, v: Tensor, *trained: Tensor) -> Tensor:
        position_bias, time_bias = trained or tables
        return ops.hstu_mha(
            longest,
            size**-0.5,
            q,
            k,
            v,
            offsets,
            position_bias=position_bias,
            time_bias=time_bias,
            time_boundaries=boundaries,
            query_times=times[1:],
            key_times=times[:-1],
        )

    return Workload(attend, [*unbiased.inputs, *([] if frozen else tables)], flops=unbiased.flops)


# From the offsets, the number of tokens and each sequence's targets.
RANGES: dict[str, Callable[[Tensor, int, Tensor], Tensor]] = {
    "causal as ranges": lambda offsets, tokens, _: grouped_target_ranges(offsets, tokens)[:, :1],
    # The built-in window does not count the query itself.
    "window 256 as ranges": lambda offsets, tokens, _: semi_local_ranges(offsets, tokens, 257, 0)[:, 1:],
    "semi-local: 64 targets, window 256, 8 first keys": lambda offsets, tokens, targets: semi_local_ranges(
        offsets, tokens, 256, 8, targets
    ),
    "NVIDIA's: 64 targets in groups of 4, context 8": lambda offsets, tokens, targets: grouped_target_ranges(
        offsets, tokens, torch.full_like(targets, 8), targets, 4
    ),
}


def with_ranges(lengths: Tensor, size: int, mask: str) -> Workload:
    offsets = offsets_of(lengths)
    key_ranges = RANGES[mask](offsets, int(lengths.sum()), torch.full_like(offsets[1:], 64)).contiguous()
    return dataclasses.replace(attention(lengths, size, causal=False, key_ranges=key_ranges), flops=None)


def cached(lengths: Tensor, size: int, new: int) -> Workload:
    offsets, longest = offsets_of(lengths), int(lengths.max())
    q, k, v = [randn(int(rows), HEADS, size) for rows in (len(lengths) * new, lengths.sum(), lengths.sum())]
    return Workload(
        lambda ops, *qkv: ops.delta_hstu_mha(longest, size**-0.5, *qkv, offsets),
        (q, k, v),
        (2 * q.nbytes + 2 * k.nbytes, 0),
        trains=False,
    )


def last_rows(lengths: Tensor, size: int, count: int) -> Workload:
    """Up to so many queries for each sequence, with a backward."""
    offsets, query_offsets, longest = (
        offsets_of(lengths),
        offsets_of(lengths.clamp(max=count)),
        int(lengths.max()),
    )
    q, k, v = [randn(int(ends[-1]), HEADS, size) for ends in (query_offsets, offsets, offsets)]
    return Workload(
        lambda ops, *qkv: ops.delta_hstu_mha(longest, size**-0.5, *qkv, offsets, query_offsets=query_offsets),
        (q, k, v),
        (2 * q.nbytes + 2 * k.nbytes, 3 * q.nbytes + 4 * k.nbytes),
    )


def one_rank(rank: int, ranks: int, tokens: int, size: int) -> Workload:
    """Its arithmetic for a history that is split among the ranks. Float64 has no room for the scores."""
    return Workload(
        lambda _, *qkv: context_parallel.attend_as_rank(rank, ranks, tokens, size**-0.5, *qkv),
        [randn(rows, HEADS, size) for rows in (tokens // ranks, tokens, tokens)],
        flops=2 * HEADS * size * tokens**2 // ranks,
        tolerance=None,
    )


def alone(name: str, make: Callable[..., Workload], *args: Any, **kwargs: Any) -> Case:
    return Case(name, functools.partial(make, *args, **kwargs), peers=())


def causal(batch: int, longest: int, size: int, note: str = "", **options: int) -> Case:
    return alone(f"{batch}×{longest}, head {size}{note}", attention, uniform(batch, longest), size, **options)


def sustained(case: Case) -> Case:
    return dataclasses.replace(case, clock="sustained", rounds=3)


def biased(batch: int, longest: int, size: int, peers: tuple[str, ...] = ("eager",)) -> list[Case]:
    name = f"{batch}×{longest}, head {size}"
    make = functools.partial(with_biases, uniform(batch, longest), size, longest)
    return [
        Case(f"{name}, both biases", make, peers=peers),
        alone(f"{name}, both frozen", make, frozen=True),
    ]


def ranged(batch: int, longest: int, size: int, mask: str) -> Case:
    return alone(f"{batch}×{longest}, head {size}, {mask}", with_ranges, uniform(batch, longest), size, mask)


def across_lengths(longest: int, size: int) -> Case:
    case = causal(2**18 // longest, longest, size)
    return Case(case.name, case.make, peers=(), series=(f"head size {size}", longest))


SUITES = {
    "attention": [
        *[causal(*shape, size) for size in (64, 128) for shape in ((256, 1024), (32, 4096))],
        causal(8, 16384, 128),
        alone("1024 skewed, head 128", attention, skewed(), 128),
        causal(2048, 128, 128),
        causal(32, 4096, 256),
        *[
            causal(*shape, 128, note, **options)
            for shape in ((256, 1024), (32, 4096))
            for note, options in (
                (", 64 targets", {"targets": 64}),
                (", 64 targets, context 8", {"targets": 64, "contextual_seq_len": 8}),
                (", 64 targets, window 256", {"targets": 64, "max_attn_len": 256}),
            )
        ],
        alone("4×8192 among 2044×128, head 128", attention, few_long(), 128),
        *[
            alone(f"256×1024, head 128, {n} cached queries", cached, uniform(256, 1024), 128, n)
            for n in (1, 64)
        ],
        *[
            Case(
                f"256×1024, head 64, float32, {precision}",
                functools.partial(float32_attention, uniform(256, 1024), 64, precision),
                peers=("eager",),
            )
            for precision in ("highest", "high")
        ],
    ],
    "sustained": [
        *[sustained(causal(2**17 // longest, longest, 128)) for longest in (2048, 4096, 8192, 16384)],
        sustained(causal(256, 1024, 128)),
        sustained(causal(16, 8192, 256)),
    ],
    "last_rows": [
        *[
            alone(f"{batch}×{longest}, head 128, last {n} rows", last_rows, uniform(batch, longest), 128, n)
            for batch, longest, counts in ((256, 1024, (1, 32, 128, 512)), (32, 4096, (256, 2048)))
            for n in counts
        ],
        *[alone(f"1×65536, head 128, rank {rank} of 8", one_rank, rank, 8, 65536, 128) for rank in range(8)],
        alone("1×65536, head 128, one GPU", one_rank, 0, 1, 65536, 128),
    ],
    "bias": [*biased(128, 200, 64), *biased(256, 1024, 64), *biased(256, 1024, 128, peers=())],
    "ranges": [
        causal(128, 200, 64),
        ranged(128, 200, 64, "causal as ranges"),
        *[
            case
            for size in (64, 128)
            for case in (
                causal(256, 1024, size),
                ranged(256, 1024, size, "causal as ranges"),
                causal(32, 4096, size),
                ranged(32, 4096, size, "causal as ranges"),
                causal(32, 4096, size, ", window 256", max_attn_len=256),
                ranged(32, 4096, size, "window 256 as ranges"),
            )
        ],
        *[ranged(32, 4096, 128, mask) for mask in RANGES if "as ranges" not in mask],
    ],
    "serving": [
        alone(f"hstu_mha, 1×{n}, head {size}", attention, torch.tensor([n]), size)
        for size in (64, 128)
        for n in (2048, 4096)
    ],
    "lengths": [across_lengths(2**n, size) for size in (64, 128, 256) for n in range(7, 14)],
    "scaling": [causal(batch, 1024, 128) for batch in (64, 640)],
}
