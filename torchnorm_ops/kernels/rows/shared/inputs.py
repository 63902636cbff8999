"""Matching an op's arguments to a row kernel's parameters, by name and once for a signature.

`x_ptr` takes the argument `x`. If the kernel also has `x_gap`, it streams x, and reads it in place whatever
its row stride. With `x_2d_stride` it follows any stride from one matrix of x to the next, such as a token's
heads, and with `x_3d_stride` from one stack of those to the next. Any other tensor is made contiguous.

Rows have a gap in place of a stride. Triton only learns whether an integer divides by 16, so a stride of
3,000 would hide the alignment that a gap of 0 and a constant width reveal. An outer gap could be far below 0,
and Inductor gives any negative integer 32 bits.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .... import fields
from ...runtime import layout, triton_internals

Sizes = dict[str, Callable[[Any], int]]  # more integers for a kernel, each computed from a call's arguments


class Inputs(NamedTuple):
    names: tuple[str, ...]  # of the parameters whose values change from call to call
    values_of: fields.Getter  # those values, from a call's arguments
    constants: dict[str, int | None]  # the other pointers and gaps
    streamed: list[Tensor]  # in the call that this was made from


def _readable(tensor: Tensor, count: int) -> tuple[Tensor, list[int]]:
    """The tensor, or a copy if that many numbers cannot give its spacing, and those numbers."""
    if count and (spacing := layout.spacing(tensor, count)) is not None:
        return tensor, spacing
    contiguous_spacing = [math.prod(tensor.shape[-dim:]) if dim > 1 else 0 for dim in range(1, count + 1)]
    return layout.contiguous(tensor), contiguous_spacing


def match_inputs(kernel: Any, a: Any, sizes: Sizes, cached: Sequence[str] = ()) -> Inputs:
    parameters = triton_internals.parameter_names(kernel)
    pointed_to = [name.removesuffix("_ptr") for name in parameters if name.endswith("_ptr")]
    tensors = {name: getattr(a, name) for name in pointed_to if name in a.__dataclass_fields__}
    gaps = {
        name: [gap for gap in (f"{name}_gap", f"{name}_2d_stride", f"{name}_3d_stride") if gap in parameters]
        for name in tensors
    }
    present = [name for name, tensor in tensors.items() if tensor is not None]
    strided = [name for name in present if not layout.is_contiguous(tensors[name])]
    given_gaps = {name: gaps[name][: max(tensors[name].dim() - 1, 1)] for name in strided}
    tensors_of = fields.attributes(present)
    to_lay_out = [(present.index(name), len(given_gaps[name])) for name in strided]

    def laid_out(a: Any) -> tuple[Any, ...]:
        values = list(tensors_of(a))
        for place, count in to_lay_out:
            values[place], spacing = _readable(values[place], count)
            values += spacing
        for size in sizes.values():
            values.append(size(a))
        return tuple(values)

    absent_pointers = {f"{name}_ptr": None for name in tensors if name not in present}
    varying_gaps = [gap for names in given_gaps.values() for gap in names]
    fixed_gaps = {gap: None for names in gaps.values() for gap in names if gap not in varying_gaps}
    return Inputs(
        names=(*(f"{name}_ptr" for name in present), *varying_gaps, *sizes),
        values_of=laid_out if strided or sizes else tensors_of,
        constants={**absent_pointers, **fixed_gaps},
        streamed=[tensors[name] for name in present if gaps[name] and name not in cached],
    )
