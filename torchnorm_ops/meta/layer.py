"""The two halves of an HSTU layer. Their forward ops are built from other ops, and so need no fake."""

from dataclasses import dataclass

from torch import Tensor

from . import gated
from .attention import check_head_size
from .checks import check_at_least, check_operand, check_rank, check_rows, check_vectors
from .common import Results, SymInt, empty_gradients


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
    def lead(self) -> Tensor:
        return self.x


@dataclass(slots=True)
class AttentionForward(Projection):
    seq_offsets: Tensor
    num_targets: Tensor | None
    alpha: float
    max_seq_len: SymInt
    scaling_seqlen: SymInt
    causal: bool
    max_attn_len: int
    contextual_seq_len: int
    min_full_attn_seq_len: int
    recompute_uvqk: bool
    recompute_normed_x: bool


@dataclass(slots=True)
class AttentionBackward(AttentionForward):
    uvqk: Tensor | None
    normed_x: Tensor | None
    stats: Tensor
    du: Tensor | None
    dattn: Tensor | None
    duvqk: Tensor | None
    needs: list[bool]


@dataclass(slots=True)
class OutputForward:
    attn: Tensor
    u: Tensor
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    output_weight: Tensor  # in the dtype of the product
    x: Tensor
    seed: Tensor | None
    row_ids: Tensor | None
    p: float
    norm_eps: float
    heads: int | None
    concat_u: bool
    concat_x: bool
    silu_u: bool
    activation: str

    @property
    def lead(self) -> Tensor:
        return self.attn


@dataclass(slots=True)
class OutputBackward(OutputForward):
    x: Tensor | None  # type: ignore[assignment]  # not saved: its gradient is dout
    dout: Tensor
    needs: list[bool]


def check_projection(a: Projection) -> None:
    device = a.x.device
    check_rank("x", a.x, 2, "[tokens, width]")
    width = check_rows("x", a.x)
    check_vectors(width, device, norm_weight=a.norm_weight, norm_bias=a.norm_bias)
    check_at_least("norm_eps", a.norm_eps, 0)
    check_at_least("num_heads", a.num_heads, 1)
    check_head_size("attn_dim", a.attn_dim)
    check_head_size("hidden_dim", a.hidden_dim)
    columns = 2 * a.num_heads * (a.hidden_dim + a.attn_dim)
    check_operand("uvqk_weight", a.uvqk_weight, (width, columns), device)
    check_vectors(columns, device, uvqk_bias=a.uvqk_bias)


def check_output(a: OutputForward, num_heads: int, linear_dim: int) -> None:
    device = a.attn.device
    check_rank("attn", a.attn, 2, "[tokens, heads * head size]")
    width = check_rows("attn", a.attn)
    if a.heads is not None:
        gated.check_heads("attn", a.attn, num_heads, linear_dim)
    check_vectors(a.heads or width, device, norm_weight=a.norm_weight, norm_bias=a.norm_bias)
    check_at_least("norm_eps", a.norm_eps, 0)
    check_rank("x", a.x, 2, "[tokens, width]")
    check_operand("x", a.x, (a.attn.shape[0], a.x.shape[1]), device)
    blocks = 1 + a.concat_u + a.concat_x
    check_operand("output_weight", a.output_weight, (blocks * width, a.x.shape[1]), device)


def attention_backward(a: AttentionBackward) -> Results:
    return empty_gradients((a.x, a.norm_weight, a.norm_bias, a.uvqk_weight, a.uvqk_bias), a.needs)


def output_backward(a: OutputBackward) -> Results:
    return empty_gradients((a.attn, a.u, a.norm_weight, a.norm_bias, a.output_weight), a.needs)
