"""Cases for jagged attention. All have 4 heads, and most are in bf16."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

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


def attention(lengths: Tensor, size: int, targets: int = 0, **mask: int) -> Workload:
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


def cached(lengths: Tensor, size: int, new: int) -> Workload:
    offsets, longest = offsets_of(lengths), int(lengths.max())
    q, k, v = [randn(int(rows), HEADS, size) for rows in (len(lengths) * new, lengths.sum(), lengths.sum())]
    return Workload(
        lambda ops, *qkv: ops.delta_hstu_mha(longest, size**-0.5, *qkv, offsets),
        (q, k, v),
        (2 * q.nbytes + 2 * k.nbytes, 0),
        trains=False,
    )


def alone(name: str, make: Callable[..., Workload], *args: Any, **kwargs: Any) -> Case:
    return Case(name, functools.partial(make, *args, **kwargs), peers=())


def causal(batch: int, longest: int, size: int, note: str = "", **options: int) -> Case:
    return alone(f"{batch}×{longest}, head {size}{note}", attention, uniform(batch, longest), size, **options)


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
    "lengths": [across_lengths(2**n, size) for size in (64, 128, 256) for n in range(7, 14)],
    "scaling": [causal(batch, 1024, 128) for batch in (64, 640)],
}
