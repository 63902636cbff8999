"""Types and allocations that the families share."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

# These may change from call to call at no cost, since they are no part of a call's key.
SymInt = Annotated[int, "SymInt"]  # an int that may stay symbolic under compile and export
PerRow = Annotated[Tensor, "PerRow"]  # has a value for each row or sequence, so its last size is no width
Mutated = Annotated[Tensor, "Mutated"]  # is written in place, and has no width either

ByHead = Annotated[Tensor, "ByHead"]  # its number of heads is part of the key, like its width
Matrix = Annotated[Tensor, "Matrix"]  # a weight, both of whose sizes are part of the key
Seed = Annotated[Tensor, "Seed"]  # of a dropout mask. Its op also takes `row_ids`, if it can be sharded.
Probability = Annotated[float, "Probability"]  # of dropout

Needs = Annotated[Any, "Needs"]  # a backward op's `Gradients`, with True for each that is wanted
Empty = Callable[[Sequence[int], torch.dtype], Tensor]  # allocates a contiguous tensor on the call's device
# Takes an op's arguments, results to fill, and a source of scratch.
Launch = Callable[[Any, Any, Empty], None]

WHOLE_ROW = -1  # as a `group_size`

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def added_in(version: tuple[int, int], default: Any) -> Any:
    """A new field of a released op. It goes last in the schema, since saved programs go by position."""
    return dataclasses.field(default=default, metadata={"added_in": version})


class ShapeAndDtype(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype


def empty_on(device: torch.device) -> Empty:
    return lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device)


def as_bits(tensor: Tensor) -> Tensor:
    """A view as integers of the same size, if there are any. Any backend can copy those."""
    return tensor.view(_BITS.get(tensor.element_size(), tensor.dtype))


def columns_a_group(group_size: int, width: int) -> int:
    return width if group_size == WHOLE_ROW else group_size


def empty_stats(empty: Empty, rows: int, center: bool) -> Tensor:
    """For each normalized row: 1/σ, then the mean if it is subtracted."""
    return empty((rows, 2 if center else 1), torch.float32)


def allocate_gradients(a: Any, empty: Empty, **unsaved: Any) -> Any:
    """For a `Backward`: each result that it needs, like its input or its property of that name.

    `unsaved` gives what to go by for the inputs that backward may not have.
    """
    needs, gradients = a.needs, []
    for name, needed in zip(needs._fields, needs):
        like = (unsaved[name] if name in unsaved else getattr(a, name)) if needed else None
        gradients.append(None if like is None else empty(like.shape, like.dtype))
    return type(needs)(*gradients)


def column_sums(width: int, dtype: torch.dtype) -> ShapeAndDtype:
    """Of a gradient's rows, which is the gradient of a bias that was added to them."""
    return ShapeAndDtype((width,), dtype)


@functools.lru_cache
def drops_any(p: float) -> bool:
    return dropout_constants(p)[0] > 0


@functools.lru_cache  # a call asks several times, and `round` is slow
def dropout_constants(p: float) -> tuple[int, float]:
    """The 16-bit value below which an element is dropped, and the factor on those that are kept."""
    return round(p * 65536), 1 / (1 - p) if p < 1 else 0.0
