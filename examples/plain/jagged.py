"""Joining and cutting jagged rows, by gathering them."""

from typing import Any

import torch
from torch import Tensor


def count_up_to(boundaries: Tensor, values: Tensor) -> Tensor:
    # `| 0` makes a copy that Inductor keeps. On a GPU, torch 2.11's searches a slice from its base's start.
    return torch.bucketize(values, boundaries | 0, right=True)


def locate(offsets: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's sequence, its index in that sequence, and whether it is real. Padding gets sequence 0."""
    row = torch.arange(rows, device=offsets.device)
    real = row < offsets[-1]
    sequence = (count_up_to(offsets, row) - 1) * real
    return sequence, row - offsets[sequence], real


def _gather(values: Tensor, rows: Tensor, real: Tensor) -> Tensor:
    with_zeros = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
    return with_zeros.index_select(0, rows.where(real, values.size(0)))


def _both_offsets(left: Any, right: Any, rows_left: int, rows_right: int) -> tuple[Tensor, Tensor]:
    """A side without offsets has the same number of rows in every sequence."""

    def even(rows: int, other: Tensor) -> Tensor:
        return torch.arange(other.size(0), device=other.device) * (rows // max(other.size(0) - 1, 1))

    if left is None:
        return even(rows_left, right), right
    return left, even(rows_right, left) if right is None else right


def concat_2D_jagged(
    values_left: Tensor,
    values_right: Tensor,
    offsets_left: Tensor | None = None,
    offsets_right: Tensor | None = None,
) -> Tensor:
    rows_left, rows_right = values_left.size(0), values_right.size(0)
    left, right = _both_offsets(offsets_left, offsets_right, rows_left, rows_right)
    sequence, index, real = locate(left + right, rows_left + rows_right)
    past_left = index - left.diff()[sequence]
    rows = torch.where(past_left < 0, left[sequence] + index, rows_left + right[sequence] + past_left)
    return _gather(torch.cat([values_left, values_right]), rows, real)


def slice_2D_jagged(
    values: Tensor, offsets: Tensor, starts: Tensor, out_offsets: Tensor, total_len: int
) -> Tensor:
    sequence, index, real = locate(out_offsets, total_len)
    return _gather(values, offsets[sequence] + starts[sequence] + index, real)


def split_2D_jagged(
    values: Tensor,
    total_len_left: int,
    total_len_right: int,
    offsets_left: Tensor | None = None,
    offsets_right: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    left, right = _both_offsets(offsets_left, offsets_right, total_len_left, total_len_right)
    offsets, lengths = left + right, left.diff()
    return (
        slice_2D_jagged(values, offsets, torch.zeros_like(lengths), left, total_len_left),
        slice_2D_jagged(values, offsets, lengths, right, total_len_right),
    )
