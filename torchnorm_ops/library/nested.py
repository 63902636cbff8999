"""Jagged nested tensors: run a row op on their values, and give its results their structure."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..meta.checks import broadcasts, check_dense, check_operand, check_rank, require
from ..reference.assertions import assert_all
from ..reference.indexing import row_repeater, select_rows
from ..reference.rows import arithmetic_dtype
from .rows import Rows
from .schema import NAMESPACE

internals.exempt_from_jagged_overrides(NAMESPACE)


def _check_first(name: str, x: Tensor, has_heads: bool) -> None:
    if x.layout != torch.jagged:
        raise RuntimeError(f"{name} must have the layout torch.jagged if it is nested, got {x.layout}")
    if internals.ragged_dim(x) == x.dim() - 1:
        raise RuntimeError(f"{name} must have a last dimension that is not ragged, got {list(x.shape)}")
    if has_heads and internals.ragged_dim(x) == x.dim() - 2:
        raise RuntimeError(f"{name} must have its ragged dimension before its heads, got {list(x.shape)}")


def _check_structure(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    if tensor.layout != torch.jagged:
        found = "a nested tensor of another layout" if tensor.is_nested else "a tensor that is not nested"
        raise RuntimeError(f"{name} must be jagged like {first_name}, got {found}")
    dim = internals.ragged_dim(first)
    if internals.ragged_dim(tensor) != dim or tensor.shape[dim] != first.shape[dim]:
        raise RuntimeError(
            f"{name} must have the offsets and the ragged dimension of {first_name}, {list(first.shape)}, "
            f"got {list(tensor.shape)}"
        )


def _for_each_sequence(name: str, modulator: Tensor, jagged: Any) -> Tensor:
    """A dense modulator with a row for each sequence, widened so that its gradient is summed unrounded."""
    dim, batch = internals.ragged_dim(jagged), jagged.shape[0]
    check_operand(name, modulator, jagged.device)
    require(
        modulator.dim() == jagged.dim()
        and broadcasts((modulator.shape[0], modulator.shape[dim]), (batch, 1)),
        lambda: (
            f"{name} must be jagged like x, or broadcast to {list(jagged.shape)}, got {list(modulator.shape)}"
        ),
    )
    modulator = modulator.to(arithmetic_dtype(jagged.dtype)).squeeze(dim)
    return modulator.expand(batch, *modulator.shape[1:])


def _as_they_lie(jagged: Any) -> tuple[Tensor, Tensor]:
    """With lengths, sequences may lie in any order. Returns that, and offsets that join each to its hole."""
    starts, lengths = jagged.offsets()[:-1], jagged.lengths()
    ends = torch.where(lengths > 0, starts + lengths, 0)
    # The leading 0 is sorted along, since torch 2.11's Inductor cannot pad a sort's result on a GPU.
    offsets, places = torch.nn.functional.pad(ends, (1, 0)).sort(stable=True)
    order = places[1:] - 1
    are_apart = offsets[1:] - lengths[order] >= offsets[:-1]
    assert_all(are_apart, "x must have sequences that do not overlap, to give each its own modulator")
    return order, offsets


def _for_each_token(modulators: Mapping[str, Tensor], jagged: Any) -> dict[str, Tensor]:
    dim, offsets = internals.ragged_dim(jagged) - 1, jagged.offsets()
    if jagged.lengths() is not None:
        order, offsets = _as_they_lie(jagged)
        modulators = {name: select_rows(rows, order) for name, rows in modulators.items()}
    repeat = row_repeater(offsets, total=jagged.values().shape[dim])
    return {name: repeat(rows).movedim(0, dim) for name, rows in modulators.items()}


def _without_holes(jagged: Any) -> Callable[[Tensor], Tensor]:
    """What zeroes the values that are in no sequence, and their gradients."""
    if jagged.lengths() is None:
        return lambda values: values
    dim, starts = internals.ragged_dim(jagged) - 1, jagged.offsets()[:-1]
    edges, ones = starts.new_zeros(jagged.values().shape[dim] + 1), torch.ones_like(starts)
    edges = edges.index_add(0, starts, ones).index_add(0, starts + jagged.lengths(), -ones)
    hole = edges.cumsum(0)[:-1] == 0
    # `masked_fill` takes no float8.
    return lambda values: torch.where(
        hole.view(-1, *[1] * (values.dim() - 1 - dim)), values.new_zeros(()), values
    )


def run_on_values(row_op: Any, rows: Rows, arguments: Mapping[str, Any]) -> Any:
    """Call the op, whose first argument is nested."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    first_name, first = next(iter(tensors.items()))
    _check_first(first_name, first, has_heads=rows.by_head)
    if indices := [name for name in tensors if name in rows.indices]:
        raise RuntimeError(f"{indices[0]} must be None when {first_name} is nested, got a tensor")
    if rows.positions in tensors:
        rows = rows.with_positions()
    clear, values, modulators = _without_holes(first), {}, {}
    for name, tensor in tensors.items():
        is_vector = tensor.dim() - tensor.is_nested == 1
        if name not in rows.arguments or (is_vector and name not in rows.per_row):
            check_dense(name, tensor)
        elif name in rows.modulators and not tensor.is_nested:
            modulators[name] = _for_each_sequence(name, tensor, first)
        else:
            _check_structure(name, tensor, first_name, first)
            if rows.by_head and name in rows.tables:  # or its tokens could broadcast along another dimension
                check_rank(
                    name, tensor, first.dim() - 1, "[..., rotated], with the dimensions of x before its heads"
                )
            elif name == rows.positions:
                check_rank(name, tensor, first.dim() - 2, "[...], with the dimensions of x before its heads")
            values[name] = clear(tensor.values())
    if modulators:
        values |= _for_each_token(modulators, first)

    def nest(name: str, result: Tensor | None) -> Tensor | None:
        return (
            result if result is None or name in rows.transposed else internals.nest_like(first, clear(result))
        )

    results, names = row_op(**{**arguments, **values}), internals.result_names(row_op)
    return tuple(map(nest, names, results)) if isinstance(results, tuple) else nest(names[0], results)
