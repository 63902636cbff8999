"""Indexing that is repeatable on every device, and right when compiled."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import internals

_PIECE_TOKENS = 128


def select_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Each of these two has a repeatable gradient on only one kind of device, as has an embedding."""
    return table.index_select(0, indices) if table.is_cpu else table[indices]


def rows_or_fill(table: Tensor, indices: Tensor, fill: int) -> Tensor:
    """`select_rows` of a matrix, where the index past its last row gives a row of `fill`."""
    count = table.shape[0]
    if internals.is_traced(table) or count == 0:  # a graph serves an empty table too, and fuses the padding
        return select_rows(F.pad(table, (0, 0, 0, 1), value=fill), indices)
    return select_rows(table, indices.clamp(max=count - 1)).masked_fill((indices == count)[:, None], fill)


def for_long_sums(tensor: Tensor) -> Tensor:
    """In float64 where there is one, since `add_to_rows` adds a row's terms one by one, maybe millions."""
    return tensor if tensor.is_mps else tensor.double()


def add_to_rows(totals: Tensor, indices: Tensor, terms: Tensor) -> Tensor:
    """The gradient of `select_rows`, added to `totals`, which it may overwrite."""
    in_place = internals.only_values_matter(totals, indices, terms)
    if totals.is_cpu:
        return (totals.index_add_ if in_place else totals.index_add)(0, indices, terms)
    return (totals.index_put_ if in_place else totals.index_put)((indices,), terms, accumulate=True)


def count_up_to(boundaries: Tensor, values: Tensor) -> Tensor:
    """How many of the sorted integer boundaries are at most each value."""
    # On a GPU, torch 2.11's Inductor searches a slice from the start of its base. It would drop a `clone`.
    return torch.searchsorted(boundaries | 0, values.contiguous(), right=True)


def row_repeater(offsets: Tensor, total: int) -> Callable[[Tensor], Tensor]:
    """What turns a row for each sequence into a row for each token.

    A row's gradient is added up one term at a time, which is slow for a long sequence on a GPU. So the rows
    go first to short pieces of the sequences, and from there to the tokens.
    """
    arange = functools.partial(torch.arange, device=offsets.device)
    batch, ends = offsets.shape[0] - 1, offsets[1:]
    tokens, pieces = arange(total), arange(batch + (total + _PIECE_TOKENS - 1) // _PIECE_TOKENS)
    piece_of_token = count_up_to(ends, tokens) + tokens // _PIECE_TOKENS
    piece_ends = arange(1, batch + 1) + ends // _PIECE_TOKENS
    sequence_of_piece = count_up_to(piece_ends, pieces).clamp(max=batch - 1)
    return lambda rows: select_rows(select_rows(rows, sequence_of_piece), piece_of_token)
