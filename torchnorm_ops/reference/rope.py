"""A rotary embedding alone. `rotary.py` puts a norm ahead of it."""

import torch
from torch import Tensor

from .. import internals
from ..meta.rope import Backward, Forward, Gradients, Results, Rotation, rotated_columns
from .assertions import require_all
from .indexing import add_to_rows, for_long_sums, rows_or_fill
from .rows import arithmetic_dtype


def _split_pairs(z: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    half = z.shape[-1] // 2
    return (z[..., ::2], z[..., 1::2]) if interleaved else (z[..., :half], z[..., half:])


def _join_pairs(left: Tensor, right: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        return torch.stack([left, right], -1).reshape(*left.shape[:-1], 2 * left.shape[-1])
    return torch.cat([left, right], -1)


def _quarter_turn(z: Tensor, interleaved: bool) -> Tensor:
    left, right = _split_pairs(z, interleaved)
    return _join_pairs(-right, left, interleaved)


def _is_in(table: Tensor, positions: Tensor) -> Tensor:
    return (positions >= 0) & (positions < table.shape[0])


def _rows_of(table: Tensor, positions: Tensor) -> Tensor:
    """A bad position gets the row past the last, since a graph may run on after its assertion."""
    return torch.where(_is_in(table, positions), positions.long(), table.shape[0]).flatten()


def _for_each_column(a: Rotation, table: Tensor, dtype: torch.dtype) -> Tensor:
    """[..., 1, rotated], for the heads of each token."""
    if a.positions is not None:
        # Autograd would add up the rows' gradients in the table's dtype.
        table = table if internals.only_values_matter(table) else table.to(dtype)
        rows = rows_or_fill(table, _rows_of(table, a.positions), 0)
        table = rows.reshape(*a.positions.shape[:-1], table.shape[1])
    table = table.to(dtype).unsqueeze(-2)
    return _join_pairs(table, table, a.interleaved) if a.half_tables else table


def _as_table(a: Rotation, terms: Tensor) -> Tensor:
    """The gradient of `_for_each_column`."""
    sums = terms.sum(-2)
    if a.half_tables:
        sums = torch.add(*_split_pairs(sums, a.interleaved))
    if a.positions is None:
        return sums
    (count, columns), rows, sums = a.cos.shape, _rows_of(a.cos, a.positions), for_long_sums(sums)
    return add_to_rows(sums.new_zeros(count + 1, columns), rows, sums.reshape(rows.shape[0], columns))[:count]


def check_positions(a: Rotation) -> None:
    if a.positions is not None:
        positions = a.positions.squeeze(-1)
        require_all(_is_in(a.cos, positions), "positions must name a row of cos and sin", positions)


def rotate(a: Rotation, z: Tensor, transposed: bool = False) -> Tensor:
    cos, sin = [_for_each_column(a, table, z.dtype) for table in (a.cos, a.sin)]
    part, rest = z.split([cos.shape[-1], z.shape[-1] - cos.shape[-1]], -1)
    if transposed:
        return torch.cat([part * cos - _quarter_turn(part * sin, a.interleaved), rest], -1)
    return torch.cat([part * cos + _quarter_turn(part, a.interleaved) * sin, rest], -1)


def table_gradients(a: Rotation, z: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    """Of `rotate(a, z)`: those of cos and of sin."""
    z, dy = [heads.narrow(-1, 0, rotated_columns(a)) for heads in (z, dy)]
    return _as_table(a, dy * z), _as_table(a, dy * _quarter_turn(z, a.interleaved))


def results(a: Forward) -> Results:
    check_positions(a)
    return Results(rotate(a, a.x.to(arithmetic_dtype(a.x.dtype))))


def gradients(a: Backward) -> Gradients:
    dy = a.dy.to(arithmetic_dtype(a.dy.dtype))
    dcos, dsin = (None, None) if a.x is None else table_gradients(a, a.x.to(dy.dtype), dy)
    return Gradients(x=rotate(a, dy, transposed=True), cos=dcos, sin=dsin)
