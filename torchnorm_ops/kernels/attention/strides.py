"""How a kernel is told the layout of a `[tokens, heads, size]` tensor.

The stride between tokens is compiled in where it can be, which saves a 64-bit register for every vector.
One that is symbolic, or keeps changing, is an argument.
"""

from typing import NamedTuple

from torch import Tensor

from ...internals import is_constant, surely
from ..runtime import layout

MOST_STRIDES = 4  # that a prepared call compiles in, besides those of contiguous tensors


class Heads(NamedTuple):
    tensor: Tensor | None = None
    gap: int | None = None  # after each head
    constant_stride: int | None = None  # 0 leaves it to the next
    stride: int | None = None


class Strides:
    """Remembers which strides have been compiled in."""

    def __init__(self) -> None:
        self._constants: set[int] = set()

    def describe(self, tensor: Tensor | None, heads: int, size: int) -> Heads:
        """The tensor is copied if a head is not dense."""
        if tensor is None:
            return Heads()
        if layout.is_contiguous(tensor):
            return Heads(tensor, 0, heads * size)
        stride, head_stride, step = tensor.stride()
        if not surely(step == 1):
            return Heads(layout.contiguous(tensor), 0, heads * size)
        if self._compiles_in(stride):
            return Heads(tensor, head_stride - size, int(stride))
        return Heads(tensor, head_stride - size, 0, _showing_alignment(stride))

    def _compiles_in(self, stride: int) -> bool:
        if not is_constant(stride) or stride == 0:
            return False
        if len(self._constants) < MOST_STRIDES:
            self._constants.add(int(stride))
        return int(stride) in self._constants


def _showing_alignment(stride: int) -> int:
    """The same value. Inductor loads vectors only if it can tell from the expression that 16 divides it."""
    return stride // 16 * 16 if surely(stride % 16 == 0) else stride
