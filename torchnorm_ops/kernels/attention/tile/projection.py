"""What backward does in passing for the HSTU layer, whose v, q and k are columns of one projection.

It takes their gradients back through a silu, and sums them over the tokens for the projection's bias. Each
tile stores its own sums, which are then added in a fixed order. Where only the LAST_ROWS are queries, q is no
part of that projection.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....meta.common import Empty
from ...common.activations import activate_grad
from ...common.add_up import AddUp, prepare_add_up
from ...runtime.device import Device
from .jagged import rows_type, tile_of


@triton.constexpr_function
def projection_type():
    """Either pointer may be None. Both are to rows of [v | q | k], or of [v | k]."""
    from collections import namedtuple

    return namedtuple("Projection", "before_silu_ptr stride partials_ptr")


@triton.jit
def first_column(
    head, PART: tl.constexpr, HEADS: tl.constexpr, A: tl.constexpr, V: tl.constexpr, LAST_ROWS: tl.constexpr
):
    return head * V if PART == "v" else HEADS * V + (head if PART == "q" or LAST_ROWS else HEADS + head) * A


@triton.constexpr_function
def projected_width(heads, qk_size, v_size, last_rows):
    return heads * (v_size + (1 if last_rows else 2) * qk_size)


@triton.jit
def load_before_silu(projection, start, column, first, length, rotation, cells, SIZE: tl.constexpr):
    stride = tl.cast(projection.stride, tl.int64)
    rows = rows_type()(projection.before_silu_ptr + start * stride + column, stride)
    pointers, mask = tile_of(rows, first, length, rotation, cells, SIZE)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def through_silu(gradient, before_silu):
    return activate_grad(gradient.to(tl.float32), before_silu.to(tl.float32), "silu").to(gradient.dtype)


@triton.jit
def store_sums(pointer, gradient, mask, cells, SIZE: tl.constexpr):
    sums = tl.sum(tl.where(mask, gradient.to(tl.float32), 0.0), 0, keep_dims=True)
    tl.store(pointer + cells[1], sums, cells[1] < SIZE)


NO_PROJECTION = dict.fromkeys(("before_silu_ptr", "before_silu_stride", "partials_ptr"))


def projection_arguments(
    before_silu: Tensor | None, sums: Tensor | None, tiles: int, empty: Empty
) -> dict[str, Any]:
    """The plan's empty slots store no sums, so those start as zeros."""
    return dict(
        before_silu_ptr=before_silu,
        before_silu_stride=None if before_silu is None else before_silu.stride(0),
        partials_ptr=None if sums is None else empty((tiles, sums.shape[0]), torch.float32).zero_(),
    )


@functools.cache
def _prepared_add_up(device: Device, width: int, dtype: torch.dtype) -> AddUp:
    """The width is no part of a call's key, and each dtype needs a launcher of its own."""
    return prepare_add_up(device, width, count=1, overlap=False)


def add_up(partials: Tensor | None, sums: Tensor | None, device: Device) -> None:
    if partials is not None and sums is not None:
        tiles, width = partials.shape
        _prepared_add_up(device, width, sums.dtype)(tiles, [partials], [sums])
