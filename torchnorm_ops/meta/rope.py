"""A rotary embedding alone. `rotary.py` puts a norm ahead of it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from . import common
from .checks import INDICES, check_operand, check_rank, check_rows, check_shape, require
from .common import ByHead, Empty, Needs


class Rotation(Protocol):
    """What all ops with a rotary embedding take, in both directions.

    The tables are [..., columns], already expanded to the tokens. Or the positions are, as [..., 1], and the
    tables are matrices.
    """

    cos: Tensor
    sin: Tensor
    interleaved: bool
    half_tables: bool
    positions: Tensor | None


@dataclass(slots=True)
class Forward:
    x: ByHead
    cos: Tensor
    sin: Tensor
    interleaved: bool = False
    half_tables: bool = False
    positions: Tensor | None = None


class Results(NamedTuple):
    y: Tensor


@dataclass(slots=True)
class Backward:
    dy: ByHead
    x: Tensor | None  # saved only for the tables' gradients
    cos: Tensor
    sin: Tensor
    interleaved: bool
    half_tables: bool
    positions: Tensor | None
    needs: Needs


class Gradients(NamedTuple):
    x: Tensor | None
    cos: Tensor | None
    sin: Tensor | None


def rotated_columns(a: Rotation) -> int:
    return a.cos.shape[-1] * (2 if a.half_tables else 1)


def check_heads(x: Tensor) -> tuple[int, int]:
    """Returns their number and their size."""
    size = check_rows("x", x)
    require(
        x.dim() > 1 and x.shape[-2] >= 1,
        lambda: f"x must have shape [..., heads, size] with at least one head, got {list(x.shape)}",
    )
    return x.shape[-2], size


def check_rotation(a: Rotation, x: Tensor) -> None:
    _, size = check_heads(x)
    check_operand("positions", a.positions, x.device, INDICES)
    for name, table in (("cos", a.cos), ("sin", a.sin)):
        check_operand(name, table, x.device)
        if a.positions is not None:
            check_rank(name, table, 2, "[most positions, columns] if there are positions")
    columns, rotated = a.cos.shape[-1], rotated_columns(a)
    wanted = "at most half a head's" if a.half_tables else "even and at most a head's"
    require(
        (rotated % 2 == 0) & (rotated <= size),
        lambda: (
            f"cos must have a last dimension that is {wanted}, "
            f"{size // 2 if a.half_tables else size}, got {columns}"
        ),
    )
    require(
        a.sin.shape[-1] == columns,
        lambda: f"sin must have the last dimension of cos, {columns}, got {a.sin.shape[-1]}",
    )


def check_tokens(a: Rotation, x: Tensor) -> None:
    if a.positions is None:
        check_shape("cos", a.cos, (*x.shape[:-2], a.cos.shape[-1]))
    else:
        check_shape("positions", a.positions, (*x.shape[:-2], 1))
    check_shape("sin", a.sin, a.cos.shape)


def check(a: Forward) -> None:
    check_rotation(a, a.x)


def allocate(a: Forward, empty: Empty) -> Results:
    check_tokens(a, a.x)
    return Results(empty(a.x.shape, a.x.dtype))


def allocate_gradients(a: Backward, empty: Empty) -> Gradients:
    return common.allocate_gradients(a, empty, x=a.dy)
