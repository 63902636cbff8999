"""A whole HSTU layer."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..checks import MAX_WIDTH, check_at_least, check_operand, check_seed, check_shape, check_vectors, require
from ..common import Empty, Needs, PerRow, Probability, Seed, SymInt, empty_stats
from . import layer_input
from .attention import Extras, batch_size, check_mask_and_bias, check_per_token


@dataclass(slots=True)
class Forward(layer_input.Projection, Extras):
    seq_offsets: PerRow
    scaling_seqlen: SymInt
    alpha: float
    output_norm_weight: Tensor | None
    output_norm_bias: Tensor | None
    output_weight: Tensor  # in the dtype of the product
    output_bias: Tensor | None = None
    seed: Seed | None = None
    p: Probability = 0.0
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
    position_bias: Tensor | None
    time_bias: Tensor | None


def check(a: Forward) -> None:
    layer_input.check(a, norm="input_norm")
    device, attn_width = a.x.device, a.num_heads * a.hidden_dim
    require(
        attn_width <= MAX_WIDTH,
        lambda: f"num_heads·hidden_dim must be at most {MAX_WIDTH}, got {attn_width}",
    )
    check_vectors(
        a.num_heads if a.group_norm else attn_width,
        device,
        output_norm_weight=a.output_norm_weight,
        output_norm_bias=a.output_norm_bias,
    )
    check_operand("output_weight", a.output_weight, device)
    check_vectors(a.x.shape[1], device, output_bias=a.output_bias)
    check_mask_and_bias(a, device)
    check_seed(a.seed, device)


def check_sizes(a: Forward) -> tuple[int, int, int]:
    """Returns the widths of attention's result, of [v | q | k] and of y."""
    (tokens, width), attn_width = a.x.shape, a.num_heads * a.hidden_dim
    vqk_width, y_width = attn_width + 2 * a.num_heads * a.attn_dim, attn_width * (3 if a.concat_ux else 1)
    check_shape("uvqk_weight", a.uvqk_weight, (width, attn_width + vqk_width))
    check_shape("output_weight", a.output_weight, (y_width, width))
    check_at_least("scaling_seqlen", a.scaling_seqlen, 0)
    batch_size(a)
    check_per_token(a, queries=tokens, keys=tokens)
    return attn_width, vqk_width, y_width


def allocate(a: Forward, empty: Empty) -> Results:
    (tokens, width), dtype = a.x.shape, a.uvqk_weight.dtype
    attn_width, vqk_width, y_width = check_sizes(a)
    return Results(
        out=empty((tokens, width), a.x.dtype),
        normed_x=empty((tokens, width), dtype),
        stats=empty_stats(empty, tokens, center=True),
        uvqk=empty((tokens, attn_width + vqk_width), dtype),
        silu_vqk=empty((tokens, vqk_width), dtype) if a.silu_qkv else None,
        attn=empty((tokens, attn_width), dtype),
        y=empty((tokens, y_width), dtype),
        gate_stats=empty_stats(empty, tokens * a.num_heads if a.group_norm else tokens, center=True),
    )
