"""A whole HSTU layer, in which what only connects the steps rides in a kernel that has the data anyway.

- The input norm copies x for the output product to add to. Going backward it adds dout, and sums it.
- The gate applies u's silu and its gradient, which it also sums for the projection's bias.
- Attention's backward does the same for the gradients of v, q and k.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ... import internals
from ...library.autocast import cast
from ...library.autograd import register_gradient
from ...library.compound_op import CompoundForward
from ...library.public import public_op
from ...library.seed import draw_seed
from ...meta.checks import check_probability
from ...meta.common import SymInt
from ...meta.hstu import layer as meta
from ...meta.hstu.pieces import NormAndSkip
from ..gated import gated_norm
from . import projection
from .layer_gradients import gate_arguments, layer_backward
from .pieces import norm_and_skip
from .projection import u_and_vqk


@functools.cache
def _multiplies_into_float32(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


def _add_product(skip: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    """In place if it may be. Otherwise `addmm` copies the skip first."""
    in_place = internals.only_values_matter(skip, y, weight)
    if skip.dtype == y.dtype:
        return skip.addmm_(y, weight) if in_place else torch.addmm(skip, y, weight)
    if in_place and skip.dtype == torch.float32 and _multiplies_into_float32(skip.device):
        return torch.addmm(skip, y, weight, out_dtype=torch.float32, out=skip)
    return (skip + y @ weight).to(skip.dtype)


def _results(a: meta.Forward) -> meta.Results:
    normed_x, stats, skip = norm_and_skip(projection.norm_arguments(a, NormAndSkip, skip_bias=a.output_bias))
    uvqk, silu_vqk = projection.project_for_attention(a, normed_x)
    u, vqk = u_and_vqk(a, uvqk)
    vqk = projection.activated(a, vqk, silu_vqk)
    attn = projection.attend(a, vqk)
    y, gate_stats = gated_norm(gate_arguments(a, attn, u))
    return meta.Results(
        out=_add_product(skip, y, a.output_weight),
        normed_x=normed_x,
        stats=stats,
        uvqk=uvqk,
        silu_vqk=vqk if a.silu_qkv else None,
        attn=attn,
        y=y,
        gate_stats=gate_stats,
    )


def _without_recomputed(a: meta.Forward, results: Any) -> tuple[meta.Forward, Any]:
    if a.recompute_normed_x:
        results = results._replace(normed_x=None)
    if a.recompute_uvqk:
        results = results._replace(uvqk=None, silu_vqk=None)
    return a, results._replace(y=None) if a.recompute_y else results


layer = CompoundForward("_hstu_layer", meta.Forward, meta.Results, compose=_results, opaque=True)
register_gradient(
    layer,
    layer_backward,
    no_gradient=("seq_offsets", "num_targets", "seed"),
    amend_saved=_without_recomputed,
    frees_saved=True,
)


@public_op("hstu_layer")
def hstu_layer(
    x: Tensor,
    seq_offsets: Tensor,
    scaling_seqlen: SymInt,
    input_norm_weight: Tensor | None,
    input_norm_bias: Tensor | None,
    uvqk_weight: Tensor,
    uvqk_bias: Tensor | None,
    output_norm_weight: Tensor | None,
    output_norm_bias: Tensor | None,
    output_weight: Tensor,
    num_heads: int,
    attn_dim: int,
    hidden_dim: int,
    *,
    output_bias: Tensor | None = None,
    alpha: float | None = None,
    norm_eps: float = 1e-6,
    dropout_ratio: float = 0.0,
    training: bool = True,
    concat_ux: bool = True,
    group_norm: bool = False,
    silu_qkv: bool = False,
    causal: bool = True,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    min_full_attn_seq_len: int = 0,
    recompute_normed_x: bool = False,
    recompute_uvqk: bool = False,
    recompute_y: bool = False,
    seed: SymInt | None = None,
) -> Tensor:
    """hstu_compute_output(attn, u, x, ...) + output_bias, where `alpha=None` is attn_dim^−½ and

    u, attn = hstu_preprocess_and_attention(x, ...)
    """
    check_probability("dropout_ratio", dropout_ratio)
    a = meta.Forward(
        x,
        norm_weight=input_norm_weight,
        norm_bias=input_norm_bias,
        uvqk_weight=uvqk_weight,
        uvqk_bias=uvqk_bias,
        norm_eps=norm_eps,
        num_heads=num_heads,
        attn_dim=attn_dim,
        hidden_dim=hidden_dim,
        silu_qkv=silu_qkv,
        seq_offsets=seq_offsets,
        scaling_seqlen=scaling_seqlen,
        alpha=max(attn_dim, 1) ** -0.5 if alpha is None else alpha,  # the check refuses a smaller size
        output_norm_weight=output_norm_weight,
        output_norm_bias=output_norm_bias,
        output_weight=output_weight,
        output_bias=output_bias,
        p=dropout_ratio if training else 0.0,
        concat_ux=concat_ux,
        group_norm=group_norm,
        causal=causal,
        num_targets=num_targets,
        max_attn_len=max_attn_len,
        contextual_seq_len=contextual_seq_len,
        min_full_attn_seq_len=min_full_attn_seq_len,
        recompute_normed_x=recompute_normed_x,
        recompute_uvqk=recompute_uvqk,
        recompute_y=recompute_y,
    )
    meta.check(a)
    projection.cast_weights(a)
    a.output_weight, a.seed = cast(output_weight, a.uvqk_weight.dtype), draw_seed(seed, a.p, x)
    return layer(a).out
