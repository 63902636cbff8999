"""Sampled softmax. An eager call gathers the rows of a few tokens at a time, which bounds its memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .. import internals
from ..meta.sampled_softmax import Backward, Forward, Gradients, Results
from .assertions import require_all
from .indexing import add_to_rows, for_long_sums, rows_or_fill
from .rows import arithmetic_dtype

_ELEMENTS_AT_ONCE = 1 << 21


class Scored(NamedTuple):
    tokens: slice
    rows: Tensor  # an entry that does not count has the one past the table's last
    queries: Tensor
    items: Tensor  # those rows of the table
    norms: Tensor | None
    logits: Tensor


def _table_rows(a: Forward) -> Tensor:
    size, positives, negatives = a.table.shape[0], a.positives.long()[:, None], a.negatives.long()
    require_all(
        (a.positives >= -1) & (a.positives < size),
        "positives must name a row of table, or be -1",
        a.positives,
    )
    exists = (negatives >= 0) & (negatives < size)
    require_all(exists | (positives < 0), "negatives must name a row of table", negatives)
    rows = torch.cat([positives, torch.where(exists & (negatives != positives), negatives, -1)], 1)
    return torch.where((positives >= 0) & (positives < size), rows, -1)


def _scored(a: Forward | Backward, table_rows: Tensor) -> Iterator[Scored]:
    dtype, (size, width) = arithmetic_dtype(a.queries.dtype), a.table.shape
    # Autograd would add up the rows' gradients in the table's dtype.
    table = a.table if internals.only_values_matter(a.table) else a.table.to(dtype)
    parts = [slice(None)]
    if not internals.is_traced(table_rows) and not internals.is_traced(table):
        step = max(_ELEMENTS_AT_ONCE // (table_rows.shape[1] * width), 1)
        parts = [slice(start, start + step) for start in range(0, table_rows.shape[0], step)] or parts
    for tokens in parts:
        counts = table_rows[tokens] >= 0
        rows, real = torch.where(counts, table_rows[tokens].long(), size), counts[:, :1]
        queries = torch.where(real, a.queries[tokens].to(dtype), 0)
        items = rows_or_fill(table, rows.flatten(), 1).to(dtype).unflatten(0, rows.shape)
        logits = (items * queries[:, None]).sum(2) / a.temperature
        norms = torch.linalg.vector_norm(items, dim=2) if a.normalize else None
        if norms is not None:
            logits = logits / norms.clamp(min=a.eps)
        # The padding keeps its zeros, so that its softmax has a derivative.
        yield Scored(tokens, rows, queries, items, norms, torch.where(counts | ~real, logits, -math.inf))


def results(a: Forward) -> Results:
    table_rows = _table_rows(a)
    logits, norms = zip(*[(part.logits, part.norms) for part in _scored(a, table_rows)], strict=True)
    all_logits = torch.cat(logits)
    loss = torch.where(table_rows[:, 0] >= 0, -all_logits.log_softmax(1)[:, 0], 0)
    return Results(loss, table_rows, all_logits, torch.cat(norms) if a.normalize else None)


def gradients(a: Backward) -> Gradients:
    size, width = a.table.shape
    dqueries, dtable = [], for_long_sums(a.dloss).new_zeros(size + 1 if a.needs.table else 0, width)
    is_positive = (torch.arange(a.table_rows.shape[1], device=a.dloss.device) == 0).to(a.dloss.dtype)
    for tokens, rows, queries, items, norms, logits in _scored(a, a.table_rows):
        counts = rows < size
        dloss = torch.where(counts, a.dloss[tokens, None], 0)
        dlogits = (logits.softmax(1) - is_positive) * dloss
        weights = dlogits / a.temperature
        if norms is not None:
            weights = weights / norms.clamp(min=a.eps)
        dqueries.append((weights[..., None] * items).sum(1))
        if a.needs.table:
            terms = weights[..., None] * queries[:, None]
            if norms is not None:
                along = dlogits * torch.where(counts & (norms >= a.eps), logits, 0)
                divisor = norms.clamp(min=a.eps)  # its square may underflow
                terms = terms.addcmul((along / divisor / divisor)[..., None], items, value=-1)
            dtable = add_to_rows(dtable, rows.flatten(), for_long_sums(terms).reshape(-1, width))
    return Gradients(torch.cat(dqueries), dtable[:size])
