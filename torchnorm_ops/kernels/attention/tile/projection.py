"""What backward does in passing for the HSTU layer, whose v, q and k are columns of one projection.

It takes their gradients back through a silu, and sums them over the tokens for the projection's bias. Each
tile stores its own sums, which are then added in a fixed order. Where only the LAST_ROWS are queries, q is no
part of that projection.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....meta.common import Empty
from ...common.activations import activate_grad
from ...common.add_up import AddUp, prepare_add_up
from ...runtime.device import Device
from ...runtime.launcher import Launcher, ceil_div
from .jagged import cells_of, padded, rows_type, tile_of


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


@triton.jit(do_not_specialize=["tokens"])
def attention_finish_dq(
    dq_ptr,
    before_silu_ptr,
    partials_ptr,
    before_silu_stride,
    tokens,
    DQ_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    A: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The silu and the sums, for a dq that was stored without them. Its tiles ignore the sequences."""
    tile, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    start, cells, column = (
        tile * BLOCK,
        cells_of(BLOCK, padded(A)),
        first_column(head, "q", HEADS, A, V, False),
    )
    first, length = tl.zeros_like(head), tl.minimum(tokens - start, BLOCK)
    rows = rows_type()(dq_ptr + start * DQ_STRIDE + head * A, DQ_STRIDE)
    pointers, mask = tile_of(rows, first, length, None, cells, A)
    dq = tl.load(pointers, mask)
    if before_silu_ptr is not None:
        projection = projection_type()(before_silu_ptr, before_silu_stride, partials_ptr)
        dq = through_silu(dq, load_before_silu(projection, start, column, first, length, None, cells, A))
        tl.store(pointers, dq, mask)
    if partials_ptr is not None:
        store_sums(partials_ptr + tile * projected_width(HEADS, A, V, False) + column, dq, mask, cells, A)


def prepare_finish_dq(
    device: Device, dq: Tensor, v_size: int, block: int
) -> Callable[[Tensor, dict[str, Any]], None]:
    """For a dq of that layout, whose heads lie side by side. It takes that and `projection_arguments`."""
    _, heads, size = dq.shape
    constants = dict(DQ_STRIDE=dq.stride(0), HEADS=heads, A=size, V=v_size, BLOCK=block)
    launcher = Launcher(attention_finish_dq, device, constants=constants, warps=4)

    def finish(dq: Tensor, projection: dict[str, Any]) -> None:
        if any(value is not None for value in projection.values()):
            launcher.launch((ceil_div(len(dq), block) * heads, 1), dq_ptr=dq, **projection, tokens=len(dq))

    return finish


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
