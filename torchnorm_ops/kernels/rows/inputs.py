"""Matching an op's arguments to a row kernel's parameters, by name and once for a signature.

`x_ptr` takes the argument `x`. If the kernel also has `x_gap`, it streams x, and reads it in place whatever
its row stride. Any other tensor is made contiguous.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ... import fields
from ..runtime import layout, triton_internals

Sizes = dict[str, Callable[[Any], int]]  # more integers for a kernel, each computed from a call's arguments


class Inputs(NamedTuple):
    names: tuple[str, ...]  # of the parameters whose values change from call to call
    values_of: fields.Getter  # those values, from a call's arguments
    constants: dict[str, int | None]  # the other pointers and gaps
    streamed: list[Tensor]  # in the call that this was made from


def _as_rows(tensor: Tensor) -> tuple[Tensor, int]:
    """A tensor whose rows are dense and evenly spaced, copied if need be, and the gap between them.

    Kernels take the gap in place of the stride. Triton only learns whether an integer divides by 16,
    so a stride of 3,000 would hide the alignment that a gap of 0 and a constant width reveal.
    """
    stride = layout.row_stride(tensor)
    return (layout.contiguous(tensor), 0) if stride is None else (tensor, stride - tensor.shape[-1])


def match_inputs(kernel: Any, a: Any, sizes: Sizes) -> Inputs:
    parameters = triton_internals.parameter_names(kernel)
    pointed_to = [name.removesuffix("_ptr") for name in parameters if name.endswith("_ptr")]
    tensors = {name: getattr(a, name) for name in pointed_to if name in a.__dataclass_fields__}
    streamed = [name for name in tensors if f"{name}_gap" in parameters]
    present = [name for name, tensor in tensors.items() if tensor is not None]
    strided = [name for name in present if not layout.is_contiguous(tensors[name])]
    gapped = [name for name in strided if name in streamed]
    tensors_of = fields.attributes(present)
    to_lay_out = [(present.index(name), name in gapped) for name in strided]

    def laid_out(a: Any) -> tuple[Any, ...]:
        values = list(tensors_of(a))
        for place, has_gap in to_lay_out:
            if has_gap:
                values[place], gap = _as_rows(values[place])
                values.append(gap)
            else:
                values[place] = layout.contiguous(values[place])
        for size in sizes.values():
            values.append(size(a))
        return tuple(values)

    absent_pointers = {f"{name}_ptr": None for name in tensors if name not in present}
    fixed_gaps = {f"{name}_gap": None for name in streamed if name not in gapped}
    return Inputs(
        names=(*(f"{name}_ptr" for name in present), *(f"{name}_gap" for name in gapped), *sizes),
        values_of=laid_out if strided or sizes else tensors_of,
        constants={**absent_pointers, **fixed_gaps},
        streamed=[tensors[name] for name in streamed if name in present],
    )
