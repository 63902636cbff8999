"""Indexing that is repeatable on every device, and right when compiled."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

_PIECE_TOKENS = 128


def select_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Each of these two has a repeatable gradient on only one kind of device, as has an embedding."""
    return table.index_select(0, indices) if table.is_cpu else table[indices]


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
