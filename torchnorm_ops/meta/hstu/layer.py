"""A whole HSTU layer. Its forward op is built from other ops, which allocate its results."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..checks import check_allocated, check_at_least, check_operand, check_shape, check_vectors
from ..common import Needs, PerRow, SymInt
from . import layer_input


@dataclass(slots=True)
class Forward(layer_input.Projection):
    seq_offsets: PerRow
    scaling_seqlen: SymInt
    alpha: float
    output_norm_weight: Tensor | None
    output_norm_bias: Tensor | None
    output_weight: Tensor  # in the dtype of the product
    output_bias: Tensor | None = None
    seed: Tensor | None = None
    p: float = 0.0
    concat_ux: bool = True
    group_norm: bool = False
    causal: bool = True
    num_targets: PerRow | None = None
    max_attn_len: int = 0
    contextual_seq_len: int = 0
    min_full_attn_seq_len: int = 0
    recompute_normed_x: bool = False
    recompute_uvqk: bool = False
    recompute_y: bool = False

    @property
    def max_seq_len(self) -> int:
        """For attention, which only divides by it."""
        return self.scaling_seqlen


class Results(NamedTuple):
    out: Tensor
    normed_x: Tensor
    stats: Tensor
    uvqk: Tensor
    silu_vqk: Tensor | None
    attn: Tensor
    y: Tensor
    gate_stats: Tensor


@dataclass(slots=True, kw_only=True)
class Backward(Forward):
    """Backward sets each large tensor to None when it is done with it, which frees it."""

    normed_x: Tensor | None  # None from the start if it is recomputed, like uvqk, silu_vqk and y
    stats: Tensor
    uvqk: Tensor | None
    silu_vqk: Tensor | None
    attn: Tensor | None
    y: Tensor | None
    gate_stats: Tensor
    dout: Tensor
    needs: Needs
    rounded_dout: Tensor | None = None  # in the dtype of the product, if the caller has that already

    @property
    def needs_norm_backward(self) -> bool:
        return self.needs.x or self.needs.norm_weight or self.needs.norm_bias or self.needs.output_bias


class Gradients(NamedTuple):
    x: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    uvqk_weight: Tensor | None
    uvqk_bias: Tensor | None
    output_norm_weight: Tensor | None
    output_norm_bias: Tensor | None
    output_weight: Tensor | None
    output_bias: Tensor | None


def check(a: Forward) -> None:
    layer_input.check(a, norm="input_norm")
    width, attn_width, device = a.x.shape[1], a.num_heads * a.hidden_dim, a.x.device
    check_at_least("scaling_seqlen", a.scaling_seqlen, 1)
    check_vectors(
        a.num_heads if a.group_norm else attn_width,
        device,
        output_norm_weight=a.output_norm_weight,
        output_norm_bias=a.output_norm_bias,
    )
    check_operand("output_weight", a.output_weight, device)
    check_shape("output_weight", a.output_weight, (attn_width * (3 if a.concat_ux else 1), width))
    check_allocated("output_weight", a.output_weight)
    check_vectors(width, device, output_bias=a.output_bias)
