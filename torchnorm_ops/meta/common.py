"""Types and allocations that the families share."""

from collections.abc import Sequence
from typing import Annotated

import torch
from torch import Tensor

SymInt = Annotated[int, "SymInt"]  # an int that may stay symbolic under compile and export
Results = tuple[Tensor | None, ...]


def empty(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def empty_stats(like: Tensor, lines: int, center: bool) -> Tensor:
    """For each normalized run of columns: 1/σ, then the mean if it is subtracted."""
    return like.new_empty((lines, 2 if center else 1), dtype=torch.float32)


def empty_gradients(inputs: Sequence[Tensor | None], needs: Sequence[bool]) -> Results:
    return tuple(
        [empty(x) if need and x is not None else None for x, need in zip(inputs, needs, strict=True)]
    )


def dropout_constants(p: float) -> tuple[int, float]:
    """The 16-bit value below which an element is dropped, and the factor on those that are kept."""
    return round(p * 65536), 1 / (1 - p) if p < 1 else 0.0
