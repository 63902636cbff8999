"""The first half of an HSTU layer: norm, projection to u, v, q and k, and attention."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import internals
from ...library.autograd import register_gradient
from ...library.compound_op import CompoundBackward, CompoundForward
from ...library.lowering import INLINED
from ...library.public import public_op
from ...meta.common import SymInt
from ...meta.hstu import attention as attention_meta
from ...meta.hstu import layer_input as meta
from ...meta.hstu.attention import ExtraKeywords
from ...meta.hstu.layer_steps import Silu, SiluBackward, SiluGradients
from ..norm import norm
from . import projection
from .layer_steps import product, silu, silu_backward
from .projection import norm_arguments
from .uvqk_views import u_and_vqk


def _activate(a: meta.Projection, qkv: Sequence[Tensor]) -> Sequence[Tensor]:
    return [F.silu(t) for t in qkv] if a.silu_qkv else qkv


def _results(a: meta.Forward) -> meta.Results:
    normed_x, stats = norm(norm_arguments(a))
    uvqk, silu_vqk = projection.project(a, normed_x)
    u, vqk = u_and_vqk(a, uvqk)
    attn = projection.attend(a, projection.activated(a, vqk, silu_vqk))
    return meta.Results(u=silu(Silu(u)).y, attn=attn, uvqk=uvqk, normed_x=normed_x, stats=stats)


def _through_attention(
    a: meta.Backward, in_place: bool
) -> tuple[Tensor, Tensor | None, projection.TableGradients]:
    """uvqk's gradient, its column sums if the kernels gave them, and the bias tables' gradients."""
    uvqk, silu_vqk = projection.projection_of(a)
    u, vqk = u_and_vqk(a, uvqk)
    has_both = a.du is not None and a.dattn is not None
    room = projection.room_in(a, uvqk.new_empty(uvqk.shape)) if in_place and has_both else projection.Room()
    if a.du is None:
        du: Any = torch.zeros_like(u)
    else:
        of_u = SiluBackward(u, dy=a.du, needs=silu_backward.results(x=True, dx_sums=room.sums is not None))
        du = (
            silu_backward(of_u)
            if room.du is None
            else silu_backward.execute(of_u, SiluGradients(room.du, room.du_sums))
        ).x
    if a.dattn is None:
        duvqk, tables = (
            torch.cat([du, torch.zeros_like(vqk)], 1),
            projection.table_gradients(a, Tensor.new_zeros),
        )
    else:
        duvqk, tables = projection.through_attention(a, vqk, silu_vqk, du, a.dattn, room)
    if a.duvqk is None:
        return duvqk, room.sums, tables
    return duvqk.add_(a.duvqk) if in_place else duvqk + a.duvqk, None, tables


def _gradients(a: meta.Backward, in_place: bool = True) -> meta.Gradients:
    # Memory peaks in this step, so a recomputed normed_x is not kept through it.
    duvqk, sums, tables = _through_attention(a, in_place)
    dweight = projection.normed_x_of(a).T @ duvqk if a.needs.uvqk_weight else None
    of_norm = projection.norm_gradients(a, duvqk @ a.uvqk_weight.T if a.needs_norm_backward else None)
    dbias = None
    if a.needs.uvqk_bias:
        dbias = duvqk.sum(0) if sums is None else sums
    return meta.Gradients(
        x=of_norm.x,
        norm_weight=of_norm.weight,
        norm_bias=of_norm.bias,
        uvqk_weight=dweight,
        uvqk_bias=dbias,
        position_bias=tables.position_bias,
        time_bias=tables.time_bias,
    )


project_and_attend = CompoundForward(
    "_hstu_project_and_attend", meta.Forward, meta.Results, compose=_results, lowering=INLINED.without_onnx()
)
project_and_attend_backward = CompoundBackward(
    "_hstu_project_and_attend_backward",
    meta.Backward,
    meta.Gradients,
    compose=_gradients,
    # What was saved is computed again, this time with a graph.
    formula=lambda a: _gradients(dataclasses.replace(a, normed_x=None, uvqk=None), in_place=False),
)
register_gradient(
    project_and_attend,
    project_and_attend_backward,
    no_gradient=attention_meta.INTEGER_INPUTS,
    unsaved=lambda a: ["uvqk"] * a.recompute_uvqk + ["normed_x"] * a.recompute_normed_x,
)


@public_op("hstu_compute_uqvk", "(Tensor u, Tensor q, Tensor k, Tensor v)")
def hstu_compute_uqvk(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    norm_eps: float,
    num_heads: int,
    attn_dim: int,
    hidden_dim: int,
    uvqk_weight: Tensor,
    uvqk_bias: Tensor | None,
    *,
    silu_qkv: bool = False,
) -> tuple[Tensor, ...]:
    """Returns silu(u), q, k and v. With `silu_qkv`, the last three go through silu too.

    [u | v | q | k] = (LN(x)·norm_weight + norm_bias) @ uvqk_weight + uvqk_bias
    """
    a = meta.Projection(
        x, norm_weight, norm_bias, uvqk_weight, uvqk_bias, norm_eps, num_heads, attn_dim, hidden_dim, silu_qkv
    )
    meta.check(a)
    projection.cast_weights(a)
    widths = [num_heads * size for size in (hidden_dim, hidden_dim, attn_dim, attn_dim)]
    u, v, q, k = product(norm(norm_arguments(a)).y, a.uvqk_weight, a.uvqk_bias).split(widths, 1)
    # Autograd forbids writing in place to a split's views. Here it is safe: nothing saves their columns.
    qkv = [internals.unsafe_view(t, (t.shape[0], num_heads, t.shape[1] // num_heads)) for t in (q, k, v)]
    return F.silu(u), *_activate(a, qkv)


@public_op("hstu_preprocess_and_attention", "(Tensor u, Tensor attn, Tensor? k, Tensor? v)")
def hstu_preprocess_and_attention(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    norm_eps: float,
    num_heads: int,
    attn_dim: int,
    hidden_dim: int,
    uvqk_weight: Tensor,
    uvqk_bias: Tensor | None,
    max_seq_len: SymInt,
    seq_offsets: Tensor,
    attn_alpha: float,
    causal: bool,
    num_targets: Tensor | None,
    max_attn_len: int,
    contextual_seq_len: int,
    recompute_uvqk_in_backward: bool,
    recompute_normed_x_in_backward: bool,
    sort_by_length: bool,
    prefill: bool = False,
    *,
    min_full_attn_seq_len: int = 0,
    scaling_seqlen: SymInt = -1,
    silu_qkv: bool = False,
    **extras: ExtraKeywords,
) -> tuple[Tensor | None, ...]:
    """Returns u and attn, and k and v if `prefill`.

    u, q, k, v = hstu_compute_uqvk(x, ...)
    attn       = hstu_mha(q, k, v, ...), with its heads side by side
    """
    a = meta.Forward(
        x,
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        uvqk_weight=uvqk_weight,
        uvqk_bias=uvqk_bias,
        norm_eps=norm_eps,
        num_heads=num_heads,
        attn_dim=attn_dim,
        hidden_dim=hidden_dim,
        silu_qkv=silu_qkv,
        seq_offsets=seq_offsets,
        num_targets=num_targets,
        alpha=attn_alpha,
        max_seq_len=max_seq_len,
        scaling_seqlen=scaling_seqlen,
        causal=causal,
        max_attn_len=max_attn_len,
        contextual_seq_len=contextual_seq_len,
        min_full_attn_seq_len=min_full_attn_seq_len,
        recompute_uvqk=recompute_uvqk_in_backward,
        recompute_normed_x=recompute_normed_x_in_backward,
        **extras,
    )
    meta.check(a)
    projection.cast_weights(a)
    results = project_and_attend(a)
    if not prefill:
        return results.u, results.attn, None, None
    # Slices, because DTensor cannot differentiate a split whose other parts go unused.
    k = results.uvqk[:, -num_heads * attn_dim :]
    v = results.uvqk[:, num_heads * hidden_dim : 2 * num_heads * hidden_dim]
    kv = [k.view(k.shape[0], num_heads, attn_dim), v.view(v.shape[0], num_heads, hidden_dim)]
    return results.u, results.attn, *_activate(a, kv)
