"""The first half of an HSTU layer. Its forward op is built from other ops, which allocate its results."""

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
from ..common import Needs, PerRow, SymInt
from .attention import Extras, check_head_size


@dataclass(slots=True)
class Projection:
    x: Tensor
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    uvqk_weight: Tensor  # in the dtype of the product, like its bias
    uvqk_bias: Tensor | None
    norm_eps: float
    num_heads: int
    attn_dim: int
    hidden_dim: int
    silu_qkv: bool

    @property
    def plain_columns(self) -> int:
        """The product's first, which attention does not take: those of u."""
        return self.num_heads * self.hidden_dim


@dataclass(slots=True)
class Forward(Projection, Extras):
    seq_offsets: PerRow
    num_targets: PerRow | None
    alpha: float
    max_seq_len: SymInt
    scaling_seqlen: SymInt = -1
    causal: bool = True
    max_attn_len: int = 0
    contextual_seq_len: int = 0
    min_full_attn_seq_len: int = 0
    recompute_uvqk: bool = False
    recompute_normed_x: bool = False


class Results(NamedTuple):
    u: Tensor
    attn: Tensor
    uvqk: Tensor
    normed_x: Tensor
    stats: Tensor


@dataclass(slots=True, kw_only=True)
class Backward(Forward):
    uvqk: Tensor | None  # None if it is recomputed, like the next
    normed_x: Tensor | None
    stats: Tensor
    du: Tensor | None
    dattn: Tensor | None
    duvqk: Tensor | None
    needs: Needs

    @property
    def needs_norm_backward(self) -> bool:
        return self.needs.x or self.needs.norm_weight or self.needs.norm_bias


class Gradients(NamedTuple):
    x: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    uvqk_weight: Tensor | None
    uvqk_bias: Tensor | None
    position_bias: Tensor | None
    time_bias: Tensor | None


def check(a: Projection, norm: str = "norm") -> None:
    """`norm` is how the public op's names for the norm's parameters begin."""
    check_rank("x", a.x, 2, "[tokens, width]")
    width, device = check_rows("x", a.x), a.x.device
    check_vectors(width, device, **{f"{norm}_weight": a.norm_weight, f"{norm}_bias": a.norm_bias})
    check_at_least("norm_eps", a.norm_eps, 0)
    check_at_least("num_heads", a.num_heads, 1)
    check_head_size("attn_dim", a.attn_dim)
    check_head_size("hidden_dim", a.hidden_dim)
    columns = 2 * a.num_heads * (a.hidden_dim + a.attn_dim)
    check_operand("uvqk_weight", a.uvqk_weight, device)
    check_shape("uvqk_weight", a.uvqk_weight, (width, columns))
    check_vectors(columns, device, uvqk_bias=a.uvqk_bias)
    check_allocated("uvqk_weight", a.uvqk_weight)
    check_allocated("uvqk_bias", a.uvqk_bias)
