"""The second half of an HSTU layer. Its forward op is built from other ops, which allocate its results."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..checks import (
    check_allocated,
    check_at_least,
    check_operand,
    check_rank,
    check_rows,
    check_shape,
    check_vectors,
)
from ..common import Needs, PerRow, Probability, Seed
from ..mul_dropout import check_heads


@dataclass(slots=True)
class Forward:
    attn: Tensor
    u: Tensor
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    output_weight: Tensor  # in the dtype of the product
    x: Tensor
    seed: Seed | None = None
    row_ids: PerRow | None = None
    p: Probability = 0.0
    norm_eps: float = 1e-6
    heads: int | None = None
    concat_u: bool = False
    concat_x: bool = False
    silu_u: bool = False
    activation: str = "none"


class Results(NamedTuple):
    out: Tensor


@dataclass(slots=True, kw_only=True)
class Backward(Forward):
    x: Tensor | None  # type: ignore[assignment]  # not saved: its gradient is dout
    dout: Tensor
    needs: Needs


class Gradients(NamedTuple):
    attn: Tensor | None
    u: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    output_weight: Tensor | None


def check(a: Forward, num_heads: int, linear_dim: int) -> None:
    check_rank("attn", a.attn, 2, "[tokens, heads * head size]")
    width, device = check_rows("attn", a.attn), a.attn.device
    if a.heads is not None:
        check_heads("attn", a.attn, num_heads, linear_dim)
    check_vectors(a.heads or width, device, norm_weight=a.norm_weight, norm_bias=a.norm_bias)
    check_at_least("norm_eps", a.norm_eps, 0)
    check_rank("x", a.x, 2, "[tokens, width]")
    check_operand("x", a.x, device)
    check_shape("x", a.x, (a.attn.shape[0], a.x.shape[1]))
    check_operand("output_weight", a.output_weight, device)
    blocks = 1 + a.concat_u + a.concat_x
    check_shape("output_weight", a.output_weight, (blocks * width, a.x.shape[1]))
    check_allocated("x", a.x)
    check_allocated("output_weight", a.output_weight)
