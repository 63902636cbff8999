"""RMS norm of queries or keys, followed by a rotary embedding."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .checks import MAX_WIDTH, check_at_least, check_operand, check_shape, require
from .common import ByHead, Empty, Needs, added_in, empty_stats
from .rope import check_rotation, check_tokens


@dataclass(slots=True)
class Forward:
    """x is [..., heads, size]. `rope.Rotation` has the shapes of the tables and the positions."""

    x: ByHead
    cos: Tensor
    sin: Tensor
    weight: Tensor | None = None  # [size] or [heads, size]
    eps: float = 1e-6
    interleaved: bool = False
    across_heads: bool = False
    weight_offset: float = 0.0
    round_before_weight: bool = False
    half_tables: bool = added_in((0, 6), default=False)
    positions: Tensor | None = added_in((0, 6), default=None)


class Results(NamedTuple):
    y: Tensor
    stats: Tensor


@dataclass(slots=True, kw_only=True)
class Backward(Forward):
    stats: Tensor
    dy: Tensor
    needs: Needs


class Gradients(NamedTuple):
    x: Tensor | None
    weight: Tensor | None
    cos: Tensor | None
    sin: Tensor | None


def row_width(a: Forward) -> int:
    heads, size = a.x.shape[-2:]
    return heads * size if a.across_heads else size


def weight_heads(a: Forward) -> int:
    """1 if all heads share the weight."""
    return 1 if a.weight is None or a.weight.dim() == 1 else int(a.x.shape[-2])


def check(a: Forward) -> None:
    check_rotation(a, a.x)
    width = row_width(a)
    require(
        width <= MAX_WIDTH,
        lambda: f"x must have at most {MAX_WIDTH} values in all its heads if across_heads, got {width}",
    )
    check_operand("weight", a.weight, a.x.device)
    check_at_least("eps", a.eps, 0)


def allocate(a: Forward, empty: Empty) -> Results:
    shape = a.x.shape
    check_tokens(a, a.x)
    if a.weight is not None:
        check_shape("weight", a.weight, shape[-1:] if a.weight.dim() == 1 else shape[-2:])
    return Results(empty(shape, a.x.dtype), empty_stats(empty, a.x.numel() // row_width(a), center=False))
