"""Matching an op's arguments to a row kernel's parameters, by name and once for a call key.

`x_ptr` takes the argument `x`. If the kernel also has `x_gap`, it streams x, and reads it in place whatever
its row stride. With `x_2d_stride` it follows any stride from one matrix of x to the next, such as a token's
heads, and with `x_3d_stride` from one stack of those to the next. Any other tensor is made contiguous.

Rows have a gap in place of a stride. Triton only learns whether an integer divides by 16, so a stride of
3,000 would hide the alignment that a gap of 0 and a constant width reveal. An outer gap could be far below 0,
and Inductor gives any negative integer 32 bits.
"""

import math
from collections.abc import Callable, Collection
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from .... import codegen, fields
from ....meta.common import dropout_constants, drops_any
from ...runtime import layout, triton_internals

# More parameters of a kernel. Each is computed from a call's arguments or, for None, compiled out.
Numbers = dict[str, Callable[[Any], float] | None]


class Inputs(NamedTuple):
    names: tuple[str, ...]  # of the parameters whose values change from call to call
    values_of: Callable[[Any], tuple[Any, ...]]  # those values, from a call's arguments
    absent: dict[str, None]  # the other pointers, gaps and numbers
    streamed: list[Tensor]  # in the call that this was made from


EPS: Numbers = dict(eps=attrgetter("eps"))


def offset_numbers(a: Any) -> Numbers:
    return dict(weight_offset=attrgetter("weight_offset") if a.weight_offset else None)


def dropout_numbers(a: Any) -> Numbers:
    if a.seed is None:
        return dict(threshold=None, scale=None)
    return dict(
        threshold=(lambda a: dropout_constants(a.p)[0]) if drops_any(a.p) else None,
        scale=lambda a: dropout_constants(a.p)[1],
    )


def _readable(tensor: Tensor, count: int) -> tuple[Tensor, list[int]]:
    """The tensor, or a copy if that many numbers cannot give its spacing, and those numbers."""
    if count and (spacing := layout.spacing(tensor, count)) is not None:
        return tensor, spacing
    contiguous_spacing = [math.prod(tensor.shape[-dim:]) if dim > 1 else 0 for dim in range(1, count + 1)]
    return layout.contiguous(tensor), contiguous_spacing


def _values_function(tensors: list[str], gaps: dict[str, int], numbers: Numbers) -> Callable[[Any], Any]:
    """It gives those tensors, so many gaps of each strided one, and the numbers. Loops would add 1 µs."""
    lines = [f"{name}, {name}_gaps = readable(a.{name}, {count})" for name, count in gaps.items()]
    values = [name if name in gaps else f"a.{name}" for name in tensors]
    values += [*(f"*{name}_gaps" for name in gaps), *(f"{name}_of(a)" for name in numbers)]
    source = "\n    ".join(["def values_of(a):", *lines, f"return {', '.join(values)},"])
    scope = {f"{name}_of": number for name, number in numbers.items()}
    return codegen.define("values_of", source, dict(scope, readable=_readable))


def match_inputs(
    kernel: Any, a: Any, numbers: Numbers, *, cached: Collection[str] = (), unread: Collection[str] = ()
) -> Inputs:
    """The kernel must have a pointer for each tensor that `unread` does not name.

    The tiling takes no account of those that `cached` names, such as the ones that many rows share.
    """
    parameters, arguments = triton_internals.parameter_names(kernel), fields.by_name(a)
    tensors = {name: value for name, value in arguments.items() if f"{name}_ptr" in parameters}
    given = {name for name, value in arguments.items() if isinstance(value, Tensor)}
    if ignored := given - {*tensors, *unread}:
        raise TypeError(f"{triton_internals.name_of(kernel)} has no pointer for {sorted(ignored)}")
    gaps = {
        name: [gap for gap in (f"{name}_gap", f"{name}_2d_stride", f"{name}_3d_stride") if gap in parameters]
        for name in tensors
    }
    present = [name for name, tensor in tensors.items() if tensor is not None]
    strided = [name for name in present if not layout.is_contiguous(tensors[name])]
    given_gaps = {name: gaps[name][: max(tensors[name].dim() - 1, 1)] for name in strided}
    computed: Numbers = {name: number for name, number in numbers.items() if number is not None}
    names = (
        *(f"{name}_ptr" for name in present),
        *(gap for own in given_gaps.values() for gap in own),
        *computed,
    )
    matched = (*(f"{name}_ptr" for name in tensors), *(gap for own in gaps.values() for gap in own), *numbers)
    return Inputs(
        names,
        _values_function(present, {name: len(own) for name, own in given_gaps.items()}, computed),
        absent={name: None for name in matched if name not in names},
        streamed=[tensors[name] for name in present if gaps[name] and name not in cached],
    )
