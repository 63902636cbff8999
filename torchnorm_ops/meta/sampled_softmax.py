"""Sampled softmax. A token's *entries* are its positive, and then its negatives."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import (
    INDICES,
    check_at_least,
    check_int32,
    check_operand,
    check_rank,
    check_rows,
    check_shape,
    check_table,
)
from .common import Empty, Needs, PerRow


@dataclass(slots=True)
class Forward:
    queries: Tensor
    table: Tensor
    positives: PerRow
    negatives: PerRow
    temperature: float = 1.0
    normalize: bool = True
    eps: float = 1e-6


class Results(NamedTuple):
    loss: Tensor
    table_rows: Tensor  # [T, 1 + R]: each entry's row, or -1 if it does not count
    logits: Tensor  # [T, 1 + R]
    norms: Tensor | None  # [T, 1 + R]: of those rows, if they are normalized


@dataclass(slots=True)
class Backward:
    queries: Tensor
    table: Tensor
    table_rows: PerRow
    logits: PerRow
    norms: PerRow | None
    dloss: PerRow
    temperature: float
    normalize: bool
    eps: float
    needs: Needs


class Gradients(NamedTuple):
    queries: Tensor | None
    table: Tensor | None


def check(a: Forward) -> None:
    device = a.queries.device
    check_rows("queries", a.queries)
    check_rank("queries", a.queries, 2, "[T, D]")
    check_table("table", a.table, a.queries, "N")
    check_operand("positives", a.positives, device, INDICES)
    check_operand("negatives", a.negatives, device, INDICES)
    check_rank("negatives", a.negatives, 2, "[T, R]")
    if not a.temperature > 0:
        raise RuntimeError(f"temperature must be above 0, got {a.temperature}")
    check_at_least("eps", a.eps, 0)


def allocate(a: Forward, empty: Empty) -> Results:
    tokens, sampled = a.queries.shape[0], a.negatives.shape[1]
    check_shape("positives", a.positives, (tokens,))
    check_shape("negatives", a.negatives, (tokens, sampled))
    check_int32("the number of rows of table", a.table.shape[0])
    check_int32("the number of positives and negatives", tokens * (1 + sampled))
    entries = (tokens, 1 + sampled)
    return Results(
        loss=empty((tokens,), torch.promote_types(a.queries.dtype, torch.float32)),
        table_rows=empty(entries, torch.int32),
        logits=empty(entries, torch.float32),
        norms=empty(entries, torch.float32) if a.normalize else None,
    )
