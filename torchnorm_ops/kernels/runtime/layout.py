"""Asking how a tensor is laid out, when its sizes and strides may be symbolic.

`is_contiguous`, `contiguous` and `reshape` would answer for the example being traced, or fail on a size that
depends on data. Here a layout that is not sure counts as the worse one, which at most costs a copy.
"""

import itertools
from typing import TypeVar

import torch
from torch import Tensor

from ...internals import is_symbolic, surely
from ...meta.checks import FLOATS, INDICES
from ...meta.common import as_bits

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)

_COPIED_AS_THEY_ARE = (*FLOATS, *INDICES)


def _even_stride(sizes: list[int], strides: list[int], default: int) -> int | None:
    """That of these dimensions taken as one, if they can be."""
    leading = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if not surely(size == 1)]
    for (_, outer), (size, inner) in itertools.pairwise(leading):
        # PyTorch writes the second form where a size might be 0.
        if not (surely(outer == inner * size) or surely(outer == inner * torch.sym_max(size, 1))):
            return None
    return leading[-1][1] if leading else default


def row_stride(tensor: Tensor) -> int | None:
    """The distance between rows, if those are dense and evenly spaced."""
    if tensor.dim() == 2 and not is_symbolic(tensor) and tensor.stride(1) == 1:  # the usual case, quickly
        return tensor.stride(0)
    (*sizes, width), (*strides, step) = tensor.shape, tensor.stride()
    return _even_stride(sizes, strides, width) if surely(step == 1) or surely(width == 1) else None


def spacing(tensor: Tensor, count: int) -> list[int] | None:
    """The gap after each dense row, then the strides of the next dimensions: `count` numbers in all.

    The last of them stands for all the remaining dimensions, which must be evenly spaced.
    """
    width = tensor.shape[-1]
    if count == 1:
        stride = row_stride(tensor)
        return None if stride is None else [stride - width]
    sizes, (*strides, step) = list(tensor.shape[:-1]), tensor.stride()
    gap = 0 if surely(sizes[-1] == 1) else strides[-1] - width
    # A dimension of size 1 may have any stride, which could hide the alignment.
    middle = [0 if surely(sizes[-dim] == 1) else strides[-dim] for dim in range(2, count)]
    outer = _even_stride(sizes[: 1 - count], strides[: 1 - count], default=0)
    is_dense = surely(step == 1) or surely(width == 1)
    return [gap, *middle, outer] if is_dense and outer is not None else None


def is_contiguous(tensor: Tensor) -> bool:
    if not is_symbolic(tensor) or not tensor.dim():
        return tensor.is_contiguous()
    stride = row_stride(tensor)
    return stride is not None and surely(stride == tensor.shape[-1])


def contiguous(tensor: MaybeTensor) -> MaybeTensor:
    if tensor is None:
        return None
    if not is_symbolic(tensor):
        return tensor.contiguous()
    return tensor if is_contiguous(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def with_gap(matrix: MaybeTensor) -> tuple[MaybeTensor, int | None]:
    """The matrix, or a copy if its rows are not dense, and the gap after each row."""
    if matrix is None:
        return None, None
    stride = row_stride(matrix)
    return (contiguous(matrix), 0) if stride is None else (matrix, stride - matrix.shape[1])


def copyable(tensor: MaybeTensor) -> MaybeTensor:
    """In a dtype that Triton copies unchanged on every GPU."""
    return tensor if tensor is None or tensor.dtype in _COPIED_AS_THEY_ARE else as_bits(tensor)
