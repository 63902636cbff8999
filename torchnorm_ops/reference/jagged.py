"""Concat, split and slice. Each row of a result names its source, so no shape depends on values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..meta import jagged as meta
from ..meta.checks import FLOATS, INDICES
from ..meta.common import as_bits
from .assertions import require_all
from .indexing import rows_or_fill
from .sequences import checked_offsets, sequences_of_rows

_INDEXABLE = (*FLOATS, *INDICES, torch.int8, torch.int16, torch.complex64, torch.complex128)


def _fetch(values: Tensor, rows: Tensor, given: Tensor) -> Tensor:
    """Those rows where `given`, and zeros elsewhere."""
    if values.dtype not in _INDEXABLE:
        return _fetch(as_bits(values.resolve_conj()), rows, given).view(values.dtype)
    count = values.shape[0]
    return rows_or_fill(values, torch.where(given & (rows >= 0) & (rows < count), rows, count), 0)


def _offsets_of_sides(a: meta.Sides, device: torch.device) -> tuple[Tensor, Tensor]:
    def of_side(name: str, offsets: Tensor | None, rows: int) -> Tensor:
        if offsets is not None:
            return checked_offsets(name, offsets, rows)
        even = torch.arange(a.batch + 1, device=device).mul(rows // torch.sym_max(a.batch, 1))
        message = f"{name} must be given unless all sequences have equally many rows"
        require_all(even[-1] == rows, message, torch.full((), rows, device=device))
        return even

    left = of_side("offsets_left", a.offsets_left, a.left_rows)
    right = of_side("offsets_right", a.offsets_right, a.right_rows)
    end = left[-1] + right[-1]
    require_all(
        end <= a.joined_rows, "values must have the rows of both sides", torch.full_like(end, a.joined_rows)
    )
    return left, right


def _ends(offsets: Tensor) -> Tensor:
    """With one for the padding."""
    return F.pad(offsets[1:], (0, 1))


def _concat(a: meta.Sides, left: Tensor, right: Tensor) -> Tensor:
    offsets_left, offsets_right = _offsets_of_sides(a, left.device)
    row, sequence, real = sequences_of_rows(offsets_left + offsets_right, a.joined_rows)
    left_end, left_row = _ends(offsets_left)[sequence], row - offsets_right[sequence]
    source = torch.where(left_row < left_end, left_row, a.left_rows + row - left_end)
    return _fetch(torch.cat([left, right]), source, real)


def _split(a: meta.Sides, joined: Tensor) -> tuple[Tensor, Tensor]:
    offsets_left, offsets_right = _offsets_of_sides(a, joined.device)

    def side(offsets: Tensor, rows: int, others_ahead: Tensor) -> Tensor:
        row, sequence, real = sequences_of_rows(offsets, rows)
        return _fetch(joined, row + others_ahead[sequence], real)

    left = side(offsets_left, a.left_rows, offsets_right)
    return left, side(offsets_right, a.right_rows, _ends(offsets_left))


def concat(a: meta.Concat) -> meta.Moved:
    return meta.Moved(_concat(a, a.values_left, a.values_right))


def concat_gradients(a: meta.ConcatBackward) -> meta.ConcatGradients:
    return meta.ConcatGradients(*_split(a, a.dout))


def split(a: meta.Split) -> meta.Halves:
    return meta.Halves(*_split(a, a.values))


def split_gradients(a: meta.SplitBackward) -> meta.Gradients:
    def or_zeros(gradient: Tensor | None, rows: int) -> Tensor:
        return a.either_gradient.new_zeros(rows, a.either_gradient.shape[1]) if gradient is None else gradient

    return meta.Gradients(_concat(a, or_zeros(a.dleft, a.left_rows), or_zeros(a.dright, a.right_rows)))


def _slices(a: meta.Slices) -> tuple[Tensor, Tensor, Tensor]:
    """Both offsets, and how many rows further on each slice lies in the whole."""
    if a.starts is None:
        offsets, out_offsets = a.offsets.long(), a.out_offsets.long()
        return offsets, out_offsets, _ends(offsets - out_offsets)
    offsets = checked_offsets("offsets", a.offsets, a.rows)
    out_offsets = checked_offsets("out_offsets", a.out_offsets, a.out_rows)
    spare = offsets - out_offsets
    fits = (a.starts >= 0) & (a.starts <= spare[1:] - spare[:-1])
    require_all(fits, "starts must keep each slice within its sequence", a.starts)
    return offsets, out_offsets, spare + F.pad(a.starts, (0, 1))


def sliced(a: meta.Slice) -> meta.Moved:
    _, out_offsets, shifts = _slices(a)
    row, sequence, real = sequences_of_rows(out_offsets, a.out_rows)
    return meta.Moved(_fetch(a.values, row + shifts[sequence], real))


def slice_gradients(a: meta.SliceBackward) -> meta.Gradients:
    offsets, out_offsets, shifts = _slices(a)
    row, sequence, _ = sequences_of_rows(offsets, a.rows)
    source = row - shifts[sequence]
    in_slice = (source >= out_offsets[sequence]) & (source < _ends(out_offsets)[sequence])
    dvalues = _fetch(a.dout, source, in_slice)
    return meta.Gradients(dvalues if a.addend is None else a.addend + dvalues)
