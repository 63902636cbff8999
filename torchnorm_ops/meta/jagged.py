"""Moving the rows of jagged batches: concat, split and slice. The values are matrices here.

The row counts are arguments, so that backward has them without keeping the values.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .checks import (
    INDICES,
    check_at_least,
    check_dense,
    check_int32,
    check_offsets,
    check_operand,
    check_rank,
    check_shape,
    count_sequences,
)
from .common import Empty, Needs, PerRow, ShapeAndDtype, SymInt


@dataclass(slots=True, kw_only=True)
class Sides:
    """How the rows of a joined batch belong to its two sides."""

    offsets_left: PerRow | None
    offsets_right: PerRow | None
    left_rows: SymInt
    right_rows: SymInt
    joined_rows: SymInt

    @property
    def batch(self) -> int:
        if self.offsets_left is not None:
            return count_sequences("offsets_left", self.offsets_left)
        assert self.offsets_right is not None
        return count_sequences("offsets_right", self.offsets_right)


@dataclass(slots=True, kw_only=True)
class Slices:
    """Which rows of a batch a slice has.

    Without `starts`, it has each sequence's last. That is for the HSTU layer, which checks the offsets.
    """

    offsets: PerRow
    starts: PerRow | None
    out_offsets: PerRow
    rows: SymInt
    out_rows: SymInt


@dataclass(slots=True)
class Concat(Sides):
    values_left: Tensor
    values_right: Tensor


@dataclass(slots=True)
class Split(Sides):
    values: Tensor


@dataclass(slots=True)
class Slice(Slices):
    values: Tensor


class Moved(NamedTuple):
    out: Tensor


class Halves(NamedTuple):
    left: Tensor
    right: Tensor


@dataclass(slots=True)
class ConcatBackward(Sides):
    dout: Tensor
    needs: Needs

    @property
    def values_left(self) -> ShapeAndDtype:
        return _with_rows(self.left_rows, self.dout)

    @property
    def values_right(self) -> ShapeAndDtype:
        return _with_rows(self.right_rows, self.dout)


@dataclass(slots=True)
class SplitBackward(Sides):
    values: Tensor  # is empty, and only chooses the backend
    dleft: Tensor | None
    dright: Tensor | None
    needs: Needs

    @property
    def either_gradient(self) -> Tensor:
        given = self.dright if self.dleft is None else self.dleft
        assert given is not None
        return given


@dataclass(slots=True)
class SliceBackward(Slices):
    dout: Tensor
    needs: Needs
    addend: Tensor | None = None  # to the result. If it is the result too, only the slices' rows are touched.

    @property
    def values(self) -> ShapeAndDtype:
        return _with_rows(self.rows, self.dout)


class ConcatGradients(NamedTuple):
    values_left: Tensor | None
    values_right: Tensor | None


class Gradients(NamedTuple):
    values: Tensor


def _with_rows(rows: int, like: Tensor) -> ShapeAndDtype:
    return ShapeAndDtype((rows, like.shape[1]), like.dtype)


def _check_values(name: str, values: Tensor) -> None:
    check_dense(name, values)
    check_rank(name, values, 2, "[T, width]")
    check_int32(f"the size of a row of {name}", values.shape[1])


def _check_sides(a: Sides, values: Tensor) -> None:
    if a.offsets_left is None and a.offsets_right is None:
        raise RuntimeError("offsets_left or offsets_right must be given, got None for both")
    check_offsets("offsets_left", a.offsets_left, values.device)
    check_offsets("offsets_right", a.offsets_right, values.device)


def check_concat(a: Concat) -> None:
    _check_values("values_left", a.values_left)
    _check_values("values_right", a.values_right)
    check_operand("values_right", a.values_right, a.values_left.device, (a.values_left.dtype,))
    _check_sides(a, a.values_left)


def check_split(a: Split) -> None:
    _check_values("values", a.values)
    _check_sides(a, a.values)


def check_slice(a: Slice) -> None:
    _check_values("values", a.values)
    check_offsets("offsets", a.offsets, a.values.device)
    check_operand("starts", a.starts, a.values.device, INDICES)
    check_offsets("out_offsets", a.out_offsets, a.values.device)


def _check_batch(a: Sides) -> None:
    batch = a.batch
    if a.offsets_right is not None:
        check_shape("offsets_right", a.offsets_right, (batch + 1,))


def allocate_concat(a: Concat, empty: Empty) -> Moved:
    _check_batch(a)
    width = a.values_left.shape[1]
    check_shape("values_left", a.values_left, (a.left_rows, width))
    check_shape("values_right", a.values_right, (a.right_rows, width))
    return Moved(empty((a.joined_rows, width), a.values_left.dtype))


def allocate_split(a: Split, empty: Empty) -> Halves:
    _check_batch(a)
    width, dtype = a.values.shape[1], a.values.dtype
    check_shape("values", a.values, (a.joined_rows, width))
    check_at_least("total_len_left", a.left_rows, 0)
    check_at_least("total_len_right", a.right_rows, 0)
    return Halves(empty((a.left_rows, width), dtype), empty((a.right_rows, width), dtype))


def allocate_split_gradient(a: SplitBackward, empty: Empty) -> Gradients:
    return Gradients(empty(*_with_rows(a.joined_rows, a.either_gradient)))


def allocate_slice(a: Slice, empty: Empty) -> Moved:
    batch, width = count_sequences("offsets", a.offsets), a.values.shape[1]
    check_shape("values", a.values, (a.rows, width))
    if a.starts is not None:
        check_shape("starts", a.starts, (batch,))
    check_shape("out_offsets", a.out_offsets, (batch + 1,))
    check_at_least("total_len", a.out_rows, 0)
    return Moved(empty((a.out_rows, width), a.values.dtype))
