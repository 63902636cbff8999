"""Concat, split and slice. Each row of a result finds its sequence, and from that the row that it copies.

Concat's kernel is also split's backward, and the other way round.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...meta import jagged as meta
from ...meta.common import Empty, Launch
from ..common.offsets import bounds_of, check_bounds, last_up_to
from ..runtime.assertions import assert_all
from ..runtime.device import device_of
from ..runtime.launcher import Launcher, at_least
from ..runtime.layout import contiguous, copyable, with_gap
from .tiles import Tiling, checkers, has_checks, own_share, tile_at, tiling_of

_TILE_BYTES = 4096
_SIDE_SIZES = ["left_rows", "right_rows", "joined_rows", "batch"]


@triton.jit
def fetch(pointer, gap, row, given, rows, column, WIDTH: tl.constexpr):
    """The bits of those rows, or zeros."""
    mask = given & (row >= 0) & (row < rows) & (column < WIDTH)
    return tl.load(pointer + row * WIDTH + row * gap + column, mask, other=0)


@triton.jit
def put(pointer, row, rows, column, values, WIDTH: tl.constexpr):
    tl.store(pointer + row * WIDTH + column, values, (row < rows) & (column < WIDTH))


@triton.jit
def even_length(offsets_ptr, rows, batch):
    """Of each sequence of a side without offsets. It is 0 for a side with them."""
    return rows // tl.maximum(batch, 1) if offsets_ptr is None else 0


@triton.jit
def side_bounds(offsets_ptr, rows, sequence, batch):
    if offsets_ptr is None:
        length = tl.where(sequence < batch, even_length(offsets_ptr, rows, batch), 0)
        start = sequence.to(tl.int64) * length
        end = start + length
    else:
        start, end = bounds_of(offsets_ptr, sequence, batch)
    return start.to(tl.int64), end.to(tl.int64)


@triton.jit
def check_side(offsets_ptr, rows, sequence, batch, armed, NAME: tl.constexpr):
    """Returns where the sequences end."""
    start, end = side_bounds(offsets_ptr, rows, sequence, batch)
    if offsets_ptr is None:
        is_even = even_length(offsets_ptr, rows, batch) * batch == rows
        assert_all(is_even, armed, NAME + " must be given unless all sequences have equally many rows")
    else:
        check_bounds(start, end, sequence, batch, rows, armed, NAME)
    return end


@triton.jit
def check_sides(offsets_left_ptr, offsets_right_ptr, left_rows, right_rows, joined_rows, batch, armed):
    if has_checks(batch):
        sequence = own_share()
        end = check_side(offsets_left_ptr, left_rows, sequence, batch, armed, "offsets_left")
        end += check_side(offsets_right_ptr, right_rows, sequence, batch, armed, "offsets_right")
        assert_all(
            (sequence != batch - 1) | (end <= joined_rows), armed, "values must have the rows of both sides"
        )


@triton.jit(do_not_specialize=_SIDE_SIZES)
def concat_rows(
    left_ptr,
    left_gap,
    right_ptr,
    right_gap,
    joined_ptr,
    offsets_left_ptr,
    offsets_right_ptr,
    left_rows,
    right_rows,
    joined_rows,
    batch,
    armed,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each joined sequence is its left rows, and then its right rows. An absent side is zeros."""
    row, _, column = tile_at(tl.program_id(0), WIDTH, ROWS, BLOCK)
    step = even_length(offsets_left_ptr, left_rows, batch) + even_length(offsets_right_ptr, right_rows, batch)
    sequence = last_up_to(row, batch + 1, offsets_left_ptr, offsets_right_ptr, step)
    _, left_end = side_bounds(offsets_left_ptr, left_rows, sequence, batch)
    right_start, _ = side_bounds(offsets_right_ptr, right_rows, sequence, batch)
    real, is_left = sequence < batch, row - right_start < left_end
    left = tl.zeros((ROWS, BLOCK), joined_ptr.dtype.element_ty)
    right = left
    if left_ptr is not None:
        left = fetch(left_ptr, left_gap, row - right_start, real & is_left, left_rows, column, WIDTH)
    if right_ptr is not None:
        right = fetch(right_ptr, right_gap, row - left_end, real & ~is_left, right_rows, column, WIDTH)
    put(joined_ptr, row, joined_rows, column, tl.where(is_left, left, right), WIDTH)
    check_sides(offsets_left_ptr, offsets_right_ptr, left_rows, right_rows, joined_rows, batch, armed)


@triton.jit(do_not_specialize=[*_SIDE_SIZES, "left_tiles"])
def split_rows(
    joined_ptr,
    joined_gap,
    left_ptr,
    right_ptr,
    offsets_left_ptr,
    offsets_right_ptr,
    left_rows,
    right_rows,
    joined_rows,
    batch,
    left_tiles,
    armed,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The inverse of `concat_rows`. The left side's tiles come first, and an absent side has none."""
    if tl.program_id(0) < left_tiles:
        if left_ptr is not None:
            row, _first, column = tile_at(tl.program_id(0), WIDTH, ROWS, BLOCK)
            step = even_length(offsets_left_ptr, left_rows, batch)
            sequence = last_up_to(row, batch + 1, offsets_left_ptr, None, step)
            ahead, _end = side_bounds(offsets_right_ptr, right_rows, sequence, batch)
            values = fetch(joined_ptr, joined_gap, row + ahead, sequence < batch, joined_rows, column, WIDTH)
            put(left_ptr, row, left_rows, column, values, WIDTH)
    elif right_ptr is not None:
        row, _first, column = tile_at(tl.program_id(0) - left_tiles, WIDTH, ROWS, BLOCK)
        step = even_length(offsets_right_ptr, right_rows, batch)
        sequence = last_up_to(row, batch + 1, offsets_right_ptr, None, step)
        _start, ahead = side_bounds(offsets_left_ptr, left_rows, sequence, batch)
        values = fetch(joined_ptr, joined_gap, row + ahead, sequence < batch, joined_rows, column, WIDTH)
        put(right_ptr, row, right_rows, column, values, WIDTH)
    check_sides(offsets_left_ptr, offsets_right_ptr, left_rows, right_rows, joined_rows, batch, armed)


@triton.jit
def check_slices(offsets_ptr, starts_ptr, out_offsets_ptr, rows, out_rows, batch, armed):
    if starts_ptr is not None and has_checks(batch):
        sequence = own_share()
        start, end = bounds_of(offsets_ptr, sequence, batch)
        out_start, out_end = bounds_of(out_offsets_ptr, sequence, batch)
        skipped = tl.load(starts_ptr + sequence, sequence < batch, other=0)
        check_bounds(start, end, sequence, batch, rows, armed, "offsets")
        check_bounds(out_start, out_end, sequence, batch, out_rows, armed, "out_offsets")
        fits = (skipped >= 0) & (skipped <= (end - start) - (out_end - out_start))
        assert_all(fits, armed, "starts must keep each slice within its sequence")


@triton.jit(do_not_specialize=["rows", "out_rows", "batch"])
def slice_rows(
    source_ptr,
    source_gap,
    target_ptr,
    offsets_ptr,
    starts_ptr,
    out_offsets_ptr,
    rows,
    out_rows,
    batch,
    armed,
    WAY: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Copies the slices "out" of the whole, or "back" into a whole of zeros, or "adds" them to one."""
    row, _, column = tile_at(tl.program_id(0), WIDTH, ROWS, BLOCK)
    sequence = last_up_to(row, batch + 1, offsets_ptr if WAY == "back" else out_offsets_ptr)
    real = sequence < batch
    start, end = bounds_of(offsets_ptr, sequence, batch)
    out_start, out_end = bounds_of(out_offsets_ptr, sequence, batch)
    if starts_ptr is None:
        shift = end.to(tl.int64) - out_end
    else:
        shift = start.to(tl.int64) + tl.load(starts_ptr + sequence, real, other=0) - out_start
    if WAY == "back":
        real &= (row - shift >= out_start) & (row - shift < out_end)
        values = fetch(source_ptr, source_gap, row - shift, real, out_rows, column, WIDTH)
        put(target_ptr, row, rows, column, values, WIDTH)
    elif WAY == "out":
        values = fetch(source_ptr, source_gap, row + shift, real, rows, column, WIDTH)
        put(target_ptr, row, out_rows, column, values, WIDTH)
    else:
        place = tl.where(real & (row + shift >= 0), row + shift, rows)
        values = fetch(source_ptr, source_gap, row, real, out_rows, column, WIDTH)
        put(
            target_ptr,
            place,
            rows,
            column,
            values + fetch(target_ptr, 0, place, real, rows, column, WIDTH),
            WIDTH,
        )
    check_slices(offsets_ptr, starts_ptr, out_offsets_ptr, rows, out_rows, batch, armed)


def _launcher(kernel: Any, like: Tensor, **constants: str) -> tuple[Launcher, Tiling]:
    elements = _TILE_BYTES // like.element_size()
    tiling = tiling_of(like.shape[1], elements, elements)
    return Launcher(
        kernel, device_of(like), constants=tiling.constants | constants, warps=1, asserts=True
    ), tiling


def _source(name: str, tensor: Tensor | None) -> dict[str, Any]:
    tensor, gap = with_gap(None if tensor is None else tensor.resolve_conj())
    return {f"{name}_ptr": copyable(tensor), f"{name}_gap": gap}


def _sides(a: meta.Sides) -> dict[str, Any]:
    return dict(
        offsets_left_ptr=contiguous(a.offsets_left),
        offsets_right_ptr=contiguous(a.offsets_right),
        left_rows=a.left_rows,
        right_rows=a.right_rows,
        joined_rows=a.joined_rows,
        batch=a.batch,
    )


def _concat(like: Tensor) -> Callable[[meta.Sides, Tensor | None, Tensor | None, Tensor], None]:
    launcher, tiling = _launcher(concat_rows, like)

    def launch(a: meta.Sides, left: Tensor | None, right: Tensor | None, joined: Tensor) -> None:
        sides = _sides(a)
        launcher.launch(
            (at_least(tiling.programs(a.joined_rows), checkers(sides["batch"])), 1),
            **_source("left", left),
            **_source("right", right),
            joined_ptr=copyable(joined),
            **sides,
        )

    return launch


def _split(like: Tensor) -> Callable[[meta.Sides, Tensor, Tensor | None, Tensor | None], None]:
    launcher, tiling = _launcher(split_rows, like)

    def launch(a: meta.Sides, joined: Tensor, left: Tensor | None, right: Tensor | None) -> None:
        sides = _sides(a)
        left_tiles = 0 if left is None else tiling.programs(a.left_rows)
        right_tiles = 0 if right is None else tiling.programs(a.right_rows)
        launcher.launch(
            (at_least(left_tiles + right_tiles, checkers(sides["batch"])), 1),
            **_source("joined", joined),
            left_ptr=copyable(left),
            right_ptr=copyable(right),
            left_tiles=left_tiles,
            **sides,
        )

    return launch


def _slice(like: Tensor, way: str) -> Callable[[meta.Slices, Tensor, Tensor], None]:
    launcher, tiling = _launcher(slice_rows, like, WAY=way)

    def launch(a: meta.Slices, source: Tensor, target: Tensor) -> None:
        batch, tiled = a.offsets.shape[0] - 1, source if way == "adds" else target
        launcher.launch(
            (at_least(tiling.programs(tiled.shape[0]), checkers(batch)), 1),
            **_source("source", source),
            target_ptr=copyable(target),
            offsets_ptr=contiguous(a.offsets),
            starts_ptr=contiguous(a.starts),
            out_offsets_ptr=contiguous(a.out_offsets),
            rows=a.rows,
            out_rows=a.out_rows,
            batch=batch,
        )

    return launch


def prepare_concat(a: meta.Concat) -> Launch:
    concat = _concat(a.values_left)
    return lambda a, results, empty: concat(a, a.values_left, a.values_right, *results)


def prepare_concat_backward(a: meta.ConcatBackward) -> Launch:
    split = _split(a.dout)
    return lambda a, gradients, empty: split(a, a.dout, *gradients)


def prepare_split(a: meta.Split) -> Launch:
    split = _split(a.values)
    return lambda a, results, empty: split(a, a.values, *results)


def prepare_split_backward(a: meta.SplitBackward) -> Launch:
    concat = _concat(a.either_gradient)
    return lambda a, gradients, empty: concat(a, a.dleft, a.dright, *gradients)


def prepare_slice(a: meta.Slice) -> Launch:
    take = _slice(a.values, "out")
    return lambda a, results, empty: take(a, a.values, *results)


def prepare_slice_backward(a: meta.SliceBackward) -> Launch:
    put_back = _slice(a.dout, "back" if a.addend is None else "adds")

    def launch(a: meta.SliceBackward, gradients: meta.Gradients, empty: Empty) -> None:
        if a.addend is not None and a.addend is not gradients.values:
            gradients.values.copy_(a.addend)
        put_back(a, a.dout, gradients.values)

    return launch
