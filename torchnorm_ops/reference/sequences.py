"""Reading and checking the values of a jagged batch's offsets, and of its page table."""

import itertools
from typing import Any

import torch
from torch import Tensor

from .. import internals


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


def lengths_and_targets(a: Any, tokens: int) -> tuple[list[int], list[int]]:
    offsets = values_of("seq_offsets", a.seq_offsets)
    if offsets[0] != 0:
        raise RuntimeError(f"seq_offsets must start at 0, got {offsets[0]}")
    if offsets[-1] > tokens:
        raise RuntimeError(f"seq_offsets must end within the {tokens} tokens, got {offsets[-1]}")
    lengths = [end - start for start, end in itertools.pairwise(offsets)]
    for index, length in enumerate(lengths):
        if length < 0:
            raise RuntimeError(f"seq_offsets must not decrease, got {offsets[index : index + 2]} at {index}")
    return lengths, [0] * len(lengths) if a.num_targets is None else counts_of("num_targets", a.num_targets)


def places(page_table: Tensor, cache: Tensor, tokens: list[range]) -> tuple[Tensor, Tensor]:
    """The pages and the slots of these tokens of each sequence, end to end."""
    (count, size), table = cache.shape[:2], values_of("page_table", page_table)
    found: list[Tensor] = [torch.zeros(2, 0, dtype=torch.int64)]
    for sequence, (row, wanted) in enumerate(zip(table, tokens, strict=True)):
        if not wanted:
            continue
        if wanted.stop > len(row) * size:
            raise RuntimeError(
                f"page_table must have room for the {wanted.stop} tokens of sequence {sequence}, "
                f"got {len(row)} pages of {size}"
            )
        for entry in range(wanted.start // size, (wanted.stop - 1) // size + 1):
            if not 0 <= row[entry] < count:
                raise RuntimeError(
                    f"page_table must name one of the {count} pages, got {row[entry]} at {[sequence, entry]}"
                )
        index = torch.arange(wanted.start, wanted.stop)
        found.append(torch.stack([torch.tensor(row)[index // size], index % size]))
    pages, slots = torch.cat(found, 1).to(cache.device)
    return pages, slots
