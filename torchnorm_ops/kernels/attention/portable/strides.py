"""How a kernel is told the layout of a `[tokens, heads, size]` tensor.

The stride between tokens is compiled in where it can be, which saves a 64-bit register for every vector.
One that is symbolic, or keeps changing, is an argument.
"""

from collections.abc import Sequence

from torch import Tensor

from ....internals import is_constant, is_symbolic, surely
from ...runtime import layout

MOST_STRIDES = 4  # that a prepared call compiles in, besides those of contiguous tensors

# The tensor, the gap after each head, the stride to compile in and, if that is 0, the stride as an argument.
Heads = tuple[Tensor | None, int | None, int | None, int | None]


class Strides:
    """Remembers which strides have been compiled in."""

    def __init__(self) -> None:
        self._constants: set[int] = set()

    def describe(self, tensors: Sequence[Tensor | None], heads: int, sizes: Sequence[int]) -> list[Heads]:
        """A tensor is copied if a head is not dense."""
        described: list[Heads] = []
        for tensor, size in zip(tensors, sizes, strict=True):
            if tensor is None:
                described.append((None, None, None, None))
                continue
            stride, head_stride, step = tensor.stride()
            if (
                not is_symbolic(tensor)
                and stride in self._constants
                and step == 1
                and not tensor.is_contiguous()
            ):
                described.append((tensor, head_stride - size, stride, None))  # a layer's usual case, quickly
            elif layout.is_contiguous(tensor):
                described.append((tensor, 0, heads * size, None))
            elif not surely(step == 1):
                described.append((layout.contiguous(tensor), 0, heads * size, None))
            elif self._compiles_in(stride):
                described.append((tensor, head_stride - size, int(stride), None))
            else:
                described.append((tensor, head_stride - size, 0, _showing_alignment(stride)))
        return described

    def _compiles_in(self, stride: int) -> bool:
        if not is_constant(stride) or stride == 0:
            return False
        if len(self._constants) < MOST_STRIDES:
            self._constants.add(int(stride))
        return int(stride) in self._constants


def _showing_alignment(stride: int) -> int:
    """The same value. Inductor loads vectors only if it can tell from the expression that 16 divides it."""
    return stride // 16 * 16 if surely(stride % 16 == 0) else stride
