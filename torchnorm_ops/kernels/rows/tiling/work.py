"""What a tiling is chosen from: how much a kernel holds, and how much it loads."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ...runtime.launcher import ceil_div


class Work(enum.Enum):
    """The kinds of row kernel, from the one that needs the fewest registers for an element to the most."""

    LEAN = enum.auto()  # one parameter, and no mask
    AFFINE = enum.auto()  # a plain norm with a bias, whose backward programs can work in pairs
    RESIDUAL = enum.auto()  # a sum of streams, with a bias or a mask
    SUBSET = enum.auto()  # the same, with loads that wait for an index
    ACTIVATED = enum.auto()  # a plain norm with an activation: much arithmetic for each byte
    ROTARY = enum.auto()  # pairs of columns in each thread, and two tables
    GATED = enum.auto()  # a second operand that outlasts the row's sums
    BRANCH = enum.auto()  # a branch that is gated or normalized before its sum, and so is read backward too
    HEAVY = enum.auto()  # several masks, or more than two parameters


class Traffic(NamedTuple):
    """What a kernel loads for each element."""

    loaded_bytes: int
    parameter_bytes: int  # that it loads as well, if it does not keep them
    table_bytes: int  # that it always loads as well, from a cache
    float32_rows: bool
    float32_parameters: bool


def traffic_of(
    streamed: Sequence[Tensor],
    parameters: Sequence[Tensor | None] = (),
    tables: Sequence[Tensor] = (),
    table_repeats: int = 1,
) -> Traffic:
    """A streamed tensor has one value, or several, for each element of the first.

    A table's value serves `table_repeats` elements.
    """
    width, present = int(streamed[0].shape[-1]), [tensor for tensor in parameters if tensor is not None]
    return Traffic(
        loaded_bytes=sum(tensor.element_size() * (int(tensor.shape[-1]) // width) for tensor in streamed),
        parameter_bytes=sum(tensor.element_size() for tensor in present),
        table_bytes=ceil_div(sum(tensor.element_size() for tensor in tables), table_repeats),
        float32_rows=any(tensor.element_size() > 2 for tensor in streamed),
        float32_parameters=any(tensor.element_size() > 2 for tensor in (*present, *tables)),
    )
