"""Reading and checking the values of a jagged batch's offsets, and of its page table."""

import itertools
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..meta.hstu.paged import MAX_CACHED
from .assertions import require_all
from .indexing import count_up_to


def values_of(name: str, tensor: Tensor) -> list[Any]:
    if internals.is_traced(tensor):
        raise RuntimeError(
            f"{name} must have values under torch.func or forward-mode AD, got a traced tensor: "
            "transform HSTU attention outside torch.compile"
        )
    if internals.is_vmapped(tensor):
        raise RuntimeError(f"{name} must be the same for the whole of a vmap, got a mapped tensor")
    return tensor.tolist()


def counts_of(name: str, counts: Tensor) -> list[int]:
    for index, count in enumerate(found := values_of(name, counts)):
        if count < 0:
            raise RuntimeError(f"{name} must be at least 0, got {count} at {index}")
    return found


def lengths_of(name: str, tensor: Tensor, tokens: int) -> list[int]:
    offsets = values_of(name, tensor)
    if offsets[0] != 0:
        raise RuntimeError(f"{name} must start at 0, got {offsets[0]}")
    if offsets[-1] > tokens:
        raise RuntimeError(f"{name} must end within the {tokens} tokens, got {offsets[-1]}")
    lengths = [end - start for start, end in itertools.pairwise(offsets)]
    for index, length in enumerate(lengths):
        if length < 0:
            raise RuntimeError(f"{name} must not decrease, got {offsets[index : index + 2]} at {index}")
    return lengths


def lengths_and_targets(a: Any, tokens: int) -> tuple[list[int], list[int]]:
    lengths = lengths_of("seq_offsets", a.seq_offsets, tokens)
    return lengths, [0] * len(lengths) if a.num_targets is None else counts_of("num_targets", a.num_targets)


def check_sorted(name: str, values: Tensor) -> None:
    require_all(values >= torch.cat([values[:1], values[:-1]]), f"{name} must not decrease", values)


def checked_offsets(name: str, offsets: Tensor, rows: int) -> Tensor:
    """As int64. The checks do not wait for a GPU, and can be traced."""
    offsets = offsets.long()
    require_all(offsets[0] == 0, f"{name} must start at 0", offsets[0])
    require_all(offsets[-1] <= rows, f"{name} must end within the rows", offsets[-1])
    check_sorted(name, offsets)
    return offsets


def sequences_of_rows(offsets: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows' numbers, their sequences, and which rows have one. The padding is one more sequence."""
    row = torch.arange(rows, device=offsets.device)
    sequence = (count_up_to(offsets, row) - 1).clamp(min=0)
    return row, sequence, sequence < offsets.shape[0] - 1


def assert_sequences(a: Any, tokens: int) -> None:
    """The checks of `lengths_and_targets`, in a form that can be traced."""
    checked_offsets("seq_offsets", a.seq_offsets, tokens)
    for name in ("num_targets", "cache_lengths"):
        if (counts := getattr(a, name, None)) is not None:
            require_all(counts >= 0, f"{name} must be at least 0", counts)


def check_room(page_table: Tensor, size: int, sequence: int, tokens: int) -> None:
    if tokens > min((width := page_table.shape[1]) * size, MAX_CACHED):
        raise RuntimeError(
            f"page_table must have room for the {tokens} tokens of sequence {sequence}, "
            f"got {width} pages of {size}" + f", and at most {MAX_CACHED} tokens" * (tokens > MAX_CACHED)
        )


def pages_and_slots(page_table: Tensor, count: int, size: int, tokens: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Of the tokens at these indices in each sequence, end to end. The cache has `count` pages."""
    found = [page_table.new_zeros(2, 0, dtype=torch.int64)]
    for sequence, (row, index) in enumerate(zip(page_table, tokens, strict=True)):
        pages = row[index // size].long()
        if any(missing := values_of("page_table", (pages < 0) | (pages >= count))):
            entry = int(index[missing.index(True)]) // size
            raise RuntimeError(
                f"page_table must name one of the {count} pages, got {int(row[entry])} at {[sequence, entry]}"
            )
        found.append(torch.stack([pages, index % size]))
    pages, slots = torch.cat(found, 1)
    return pages, slots
