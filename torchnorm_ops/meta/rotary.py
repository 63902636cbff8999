"""RMS norm of queries or keys, followed by a rotary embedding."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .checks import MAX_WIDTH, check_at_least, check_operand, check_rows, check_shape, require
from .common import ByHead, Empty, Needs, empty_stats


@dataclass(slots=True)
class Forward:
    """x is [..., heads, size]. cos and sin are [..., rotated], already expanded to its tokens."""

    x: ByHead
    cos: Tensor
    sin: Tensor
    weight: Tensor | None = None  # [size] or [heads, size]
    eps: float = 1e-6
    interleaved: bool = False
    across_heads: bool = False
    weight_offset: float = 0.0
    round_before_weight: bool = False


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


def check_heads(x: Tensor) -> tuple[int, int]:
    """Returns their number and their size."""
    size = check_rows("x", x)
    require(
        x.dim() > 1 and x.shape[-2] >= 1,
        lambda: f"x must have shape [..., heads, size] with at least one head, got {list(x.shape)}",
    )
    return x.shape[-2], size


def check(a: Forward) -> None:
    (_, size), device = check_heads(a.x), a.x.device
    width, rotated = row_width(a), a.cos.shape[-1]
    require(
        width <= MAX_WIDTH,
        lambda: f"x must have at most {MAX_WIDTH} values in all its heads if across_heads, got {width}",
    )
    check_operand("cos", a.cos, device)
    check_operand("sin", a.sin, device)
    check_operand("weight", a.weight, device)
    require(
        (rotated % 2 == 0) & (rotated <= size),
        lambda: f"cos must have a last dimension that is even and at most a head's, {size}, got {rotated}",
    )
    require(
        a.sin.shape[-1] == rotated,
        lambda: f"sin must have the last dimension of cos, {rotated}, got {a.sin.shape[-1]}",
    )
    check_at_least("eps", a.eps, 0)


def allocate(a: Forward, empty: Empty) -> Results:
    shape = a.x.shape
    check_shape("cos", a.cos, (*shape[:-2], a.cos.shape[-1]))
    check_shape("sin", a.sin, a.cos.shape)
    if a.weight is not None:
        check_shape("weight", a.weight, shape[-1:] if a.weight.dim() == 1 else shape[-2:])
    return Results(empty(shape, a.x.dtype), empty_stats(empty, a.x.numel() // row_width(a), center=False))
