"""Norm, multiply, dropout."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .checks import check_at_least, check_operand, check_rows, check_seed, check_shape, check_vectors, require
from .common import Empty, Needs, PerRow, Probability, Seed, ShapeAndDtype, column_sums, empty_stats

ACTIVATIONS = ("none", "silu", "sigmoid")
# Each block of the result has its own stream of the dropout mask.
PRODUCT_STREAM, U_STREAM, X_STREAM = 0, 1, 2


@dataclass(slots=True)
class Forward:
    x: Tensor
    u: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    seed: Seed | None = None  # None turns dropout off
    row_ids: PerRow | None = None  # each row's position in the whole tensor, if this is a shard
    p: Probability = 0.0
    eps: float = 1e-5
    heads: int | None = None  # None is the layer form
    concat_u: bool = False
    concat_x: bool = False
    silu_u: bool = False
    activation: str = "none"


class Results(NamedTuple):
    y: Tensor
    stats: Tensor


@dataclass(slots=True, kw_only=True)
class Backward(Forward):
    stats: Tensor
    dy: Tensor
    needs: Needs
    writes_slices: bool = False  # whether the gradients of x and u are written to columns of wider tensors

    @property
    def du_sums(self) -> ShapeAndDtype:
        return column_sums(self.u.shape[-1], self.u.dtype)

    @property
    def y(self) -> Tensor:
        return self.dy


class Gradients(NamedTuple):
    x: Tensor | None
    u: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    du_sums: Tensor | None
    y: Tensor | None  # computed again


def check_heads(name: str, x: Tensor, num_heads: int, linear_dim: int) -> None:
    width = check_rows(name, x)
    check_at_least("num_heads", num_heads, 1)
    require(
        width % num_heads == 0,
        lambda: f"num_heads must divide the width of {name}, {width}, got {num_heads}",
    )
    require(
        linear_dim == -1 or linear_dim * num_heads == width,
        lambda: f"linear_dim must be -1 or width / num_heads, {width // num_heads}, got {linear_dim}",
    )


def check(a: Forward) -> None:
    width, device = check_rows("x", a.x), a.x.device
    check_operand("u", a.u, device)
    check_vectors(a.heads or width, device, weight=a.weight, bias=a.bias)
    check_at_least("eps", a.eps, 0)
    if a.activation not in ACTIVATIONS:
        raise RuntimeError(f"mul_u_activation_type must be one of {ACTIVATIONS}, got {a.activation!r}")
    check_seed(a.seed, device)


def allocate(a: Forward, empty: Empty) -> Results:
    shape = a.x.shape
    check_shape("u", a.u, shape)
    width, blocks = shape[-1], 1 + a.concat_u + a.concat_x
    y = empty(shape if blocks == 1 else (*shape[:-1], blocks * width), a.x.dtype)
    return Results(y, empty_stats(empty, a.x.numel() // width * (a.heads or 1), center=True))
