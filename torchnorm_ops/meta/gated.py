"""Norm, multiply, dropout."""

from dataclasses import dataclass

from torch import Tensor

from .checks import check_at_least, check_operand, check_rows, check_seed, check_vectors, require
from .common import Results, empty, empty_gradients, empty_stats

ACTIVATIONS = ("none", "silu", "sigmoid")
# Each block of the result has its own stream of the dropout mask.
PRODUCT_STREAM, U_STREAM, X_STREAM = 0, 1, 2


@dataclass(slots=True)
class Forward:
    x: Tensor
    u: Tensor
    weight: Tensor | None
    bias: Tensor | None
    seed: Tensor | None  # None turns dropout off
    row_ids: Tensor | None  # each row's position in the whole tensor, if this is a shard
    p: float
    eps: float
    heads: int | None  # None is the layer form
    concat_u: bool
    concat_x: bool
    silu_u: bool
    activation: str

    @property
    def lead(self) -> Tensor:
        return self.x


@dataclass(slots=True)
class Backward(Forward):
    stats: Tensor
    dy: Tensor
    needs: list[bool]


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


def forward(a: Forward) -> Results:
    x, device = a.x, a.x.device
    width = check_rows("x", x)
    check_operand("u", a.u, x.shape, device)
    check_vectors(a.heads or width, device, weight=a.weight, bias=a.bias)
    check_at_least("eps", a.eps, 0)
    if a.activation not in ACTIVATIONS:
        raise RuntimeError(f"mul_u_activation_type must be one of {ACTIVATIONS}, got {a.activation!r}")
    check_seed(a.seed, device)
    blocks = 1 + a.concat_u + a.concat_x
    y = empty(x) if blocks == 1 else x.new_empty((*x.shape[:-1], blocks * width))
    return y, empty_stats(x, x.numel() // width * (a.heads or 1), True)


def backward(a: Backward) -> Results:
    return empty_gradients((a.x, a.u, a.weight, a.bias), a.needs)
