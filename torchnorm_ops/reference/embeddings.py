"""Position and time embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..meta.embeddings import Backward, Forward, Gradients, Results
from .dropout import Dropout
from .indexing import add_to_rows, count_up_to, for_long_sums, select_rows
from .rows import arithmetic_dtype
from .sequences import assert_sequences, check_sorted, sequences_of_rows


def _table_rows(a: Forward) -> Tensor:
    tokens, positions = a.x.shape[0], a.position_weight.shape[0]
    assert_sequences(a, tokens)
    offsets = a.seq_offsets.long()
    token, sequence, real = sequences_of_rows(offsets, tokens)

    def by_token(per_sequence: Tensor) -> Tensor:
        return F.pad(per_sequence.long(), (0, 1))[sequence]

    def counts(given: Tensor | None) -> Tensor:
        return torch.zeros_like(token) if given is None else by_token(given)

    start, end = offsets[sequence], by_token(offsets[1:])
    index, history = token - start, (end - start - counts(a.num_targets)).clamp(min=0)
    if a.from_end:
        from_end = (history - index).clamp(min=0) + a.contextual_seq_len
        position = torch.where(index < a.contextual_seq_len, index, from_end)
    else:
        position = torch.minimum(index, history) + counts(a.cache_lengths).clamp(max=positions)
    rows = [position.clamp(min=0).clamp(max=positions - 1)]
    if a.time_boundaries is not None and a.timestamps is not None:
        check_sorted("time_boundaries", a.time_boundaries)
        last = (end - 1).clamp(min=0).clamp(max=tokens - 1)
        now = a.timestamps[last] if a.query_times is None else by_token(a.query_times)
        rows.append(positions + count_up_to(a.time_boundaries, now - a.timestamps))
    return torch.where(real[:, None], torch.stack(rows, 1), -1)


def _tables(a: Forward | Backward, table_rows: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each table, and the tokens' rows of it. The padding has the first row."""
    tables = [(a.position_weight, table_rows[:, 0])]
    if a.time_weight is not None:
        tables.append((a.time_weight, table_rows[:, 1] - a.position_weight.shape[0]))
    return [(table, rows.long().clamp(min=0)) for table, rows in tables]


def results(a: Forward) -> Results:
    table_rows = _table_rows(a)
    z = a.alpha * a.x.to(arithmetic_dtype(a.x.dtype))
    for table, rows in _tables(a, table_rows):
        z = z + select_rows(table.to(z.dtype), rows)
    z = torch.where(table_rows[:, :1] >= 0, z, 0)
    return Results(Dropout(z, a.seed, None, a.p, stream=0)(z), table_rows)


def gradients(a: Backward) -> Gradients:
    dout = torch.where(a.table_rows[:, :1] >= 0, a.dout.to(arithmetic_dtype(a.dout.dtype)), 0)
    dz = Dropout(dout, a.seed, None, a.p, stream=0)(dout)
    terms = for_long_sums(dz)
    dtables = [
        add_to_rows(terms.new_zeros(table.shape), rows, terms) if needed else None
        for (table, rows), needed in zip(_tables(a, a.table_rows), a.needs[1:], strict=False)
    ]
    return Gradients(a.alpha * dz, dtables[0], dtables[1] if a.time_weight is not None else None)
