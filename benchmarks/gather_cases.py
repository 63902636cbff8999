"""Cases for the ops around the layers: jagged concat, split and slice, embeddings and sampled softmax."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .case import Case, Workload
from .hstu_cases import event_times, offsets_of, randn, skewed, uniform

ROWS, WIDTH = 200_000, 512
POSITIONS, TIME_BINS = 8192, 2049


def lengths_up_to(longest: int | None) -> Tensor:
    """About ROWS in all. Without a longest, they follow a power law."""
    return uniform(round(ROWS / (0.75 * longest)), longest) if longest else skewed().repeat(2)


def _sides(longest: int | None) -> tuple[Tensor, Tensor]:
    """A history, and up to 64 candidates."""
    lengths = lengths_up_to(longest)
    candidates = torch.minimum(lengths // 2, uniform(len(lengths), 64))
    return lengths - candidates, candidates


def concat(longest: int | None, width: int = WIDTH) -> Workload:
    sides = _sides(longest)
    inputs, offsets = [randn(int(side.sum()), width) for side in sides], list(map(offsets_of, sides))
    moved = 2 * sum(side.nbytes for side in inputs)
    return Workload(lambda ops, *values: ops.concat_2D_jagged(*values, *offsets), inputs, (moved, moved))


def split(longest: int | None, width: int = WIDTH) -> Workload:
    sides = _sides(longest)
    totals, offsets = [int(side.sum()) for side in sides], list(map(offsets_of, sides))
    moved = 2 * (values := randn(sum(totals), width)).nbytes
    return Workload(lambda ops, x: ops.split_2D_jagged(x, *totals, *offsets), [values], (moved, moved))


def sliced(longest: int | None, width: int = WIDTH) -> Workload:
    """Each sequence's last three quarters."""
    lengths = lengths_up_to(longest)
    kept, values = lengths - lengths // 4, randn(int(lengths.sum()), width)
    where = (offsets_of(lengths), (lengths - kept).cuda(), offsets_of(kept), int(kept.sum()))
    taken = where[-1] * values[0].nbytes
    return Workload(
        lambda ops, x: ops.slice_2D_jagged(x, *where), [values], (2 * taken, taken + values.nbytes)
    )


def embeddings(longest: int | None, width: int = WIDTH, dropout: float = 0.0) -> Workload:
    """Meta's settings. The floor is a copy of x."""
    lengths = lengths_up_to(longest)
    x, offsets = randn(int(lengths.sum()), width), offsets_of(lengths)
    options = dict(
        alpha=width**0.5,
        from_end=True,
        num_targets=_sides(longest)[1].cuda(),
        time_boundaries=60 * torch.arange(1, TIME_BINS).square().cuda(),
        timestamps=event_times(len(x)),
        dropout_ratio=dropout,
    )

    def embed(ops: Any, x: Tensor, position_weight: Tensor, time_weight: Tensor) -> Tensor:
        return ops.add_position_embeddings(x, offsets, position_weight, time_weight=time_weight, **options)

    tables = [randn(rows, width, dtype=torch.float32) for rows in (POSITIONS, TIME_BINS)]
    return Workload(embed, [x, *tables], (2 * x.nbytes, 2 * x.nbytes))


def sampled_softmax(
    tokens: int,
    width: int,
    negatives: int,
    items: int,
    dtype: torch.dtype = torch.float32,
    power: float = 1.0,
) -> Workload:
    """A `power` above 1 makes the first items popular."""
    draws = torch.rand(tokens, 1 + negatives, generator=torch.Generator().manual_seed(0))
    rows = (draws**power * items).long().clamp(max=items - 1).cuda()
    indices = (rows[:, 0].contiguous(), rows[:, 1:].contiguous())
    inputs = [randn(tokens, width, dtype=dtype) * width**-0.5, randn(items, width, dtype=dtype)]
    return Workload(lambda ops, *floats: ops.sampled_softmax_loss(*floats, *indices, 0.05), inputs)


def _case(name: str, make: Callable[..., Workload], *args: Any, peers: bool = False, **options: Any) -> Case:
    made = functools.partial(make, *args, **options)
    return Case(name, made) if peers else Case(name, made, peers=(), rounds=3)


_BY_ROW = {"concat": concat, "split": split, "slice": sliced, "embeddings": embeddings}
_LENGTHS = {"lengths to 250": 250, "to 2,048": 2048, "to 16,384": 16384, "power law": None}

SUITES = {
    "gather": [
        *[
            _case(f"{op}, {name}", make, longest, peers=longest == 2048)
            for op, make in _BY_ROW.items()
            for name, longest in _LENGTHS.items()
        ],
        *[
            _case(f"{op}, to 2,048, width {width}", make, 2048, width)
            for op, make in _BY_ROW.items()
            for width in (200, 1024)
        ],
        _case("embeddings, to 2,048, dropout", embeddings, 2048, dropout=0.1),
        _case(
            "sampled softmax 11200×256, 128 of 26,744", sampled_softmax, 11200, 256, 128, 26744, peers=True
        ),
        _case("the same, popular items", sampled_softmax, 11200, 256, 128, 26744, power=8),
        _case("the same, bf16", sampled_softmax, 11200, 256, 128, 26744, torch.bfloat16),
        _case("sampled softmax 12800×50, 128 of 3,706", sampled_softmax, 12800, 50, 128, 3706),
        _case("sampled softmax 4096×512, 512 of 1,000,000", sampled_softmax, 4096, 512, 512, 10**6),
    ]
}
