"""The first half of an HSTU layer: norm, projection to u, v, q and k, and attention."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import silu

from ... import fields, internals
from ...library.autocast import product_dtype
from ...library.autograd import register_gradient
from ...library.compound_op import CompoundBackward, CompoundForward
from ...library.public import public_op
from ...meta import norm as norm_meta
from ...meta.common import SymInt
from ...meta.hstu import attention as attention_meta
from ...meta.hstu import layer_input as meta
from ...reference.rows import activate_grad
from ..norm import norm, norm_backward
from .attention import attention, attention_backward

AnyProjection = TypeVar("AnyProjection", bound=meta.Projection)
View = Callable[[Tensor, tuple[int, ...]], Tensor]


def _norm_arguments(a: meta.Projection) -> norm_meta.Forward:
    return norm_meta.Forward(a.x, a.norm_weight, a.norm_bias, eps=a.norm_eps, out_dtype=a.uvqk_weight.dtype)


def _project(a: meta.Projection, normed_x: Any) -> Tensor:
    if a.uvqk_bias is None:
        return normed_x @ a.uvqk_weight
    return torch.addmm(a.uvqk_bias, normed_x, a.uvqk_weight)


def _by_head(a: meta.Projection, t: Tensor, view: View = Tensor.view) -> Tensor:
    tokens, width = t.shape
    return view(t, (tokens, a.num_heads, width // a.num_heads))


def _side_by_side(t: Tensor, view: View = Tensor.reshape) -> Tensor:
    tokens, heads, size = t.shape
    return view(t, (tokens, heads * size))


def _split(a: meta.Projection, uvqk: Tensor, view: View = Tensor.view) -> tuple[Tensor, ...]:
    """Views of the projection's columns, as u, q, k and v."""
    v_width, qk_width = a.num_heads * a.hidden_dim, a.num_heads * a.attn_dim
    u, v, q, k = uvqk.split([v_width, v_width, qk_width, qk_width], 1)
    return u, _by_head(a, q, view), _by_head(a, k, view), _by_head(a, v, view)


def _activate(a: meta.Projection, qkv: Sequence[Tensor]) -> Sequence[Tensor]:
    return [silu(t) for t in qkv] if a.silu_qkv else qkv


def _attention_arguments(a: meta.Forward, qkv: Sequence[Tensor]) -> attention_meta.Forward:
    q, k, v = _activate(a, qkv)
    return attention_meta.Forward(
        q,
        k,
        v,
        seq_offsets=a.seq_offsets,
        num_targets=a.num_targets,
        alpha=a.alpha,
        max_seq_len=a.max_seq_len,
        scaling_seqlen=a.scaling_seqlen,
        causal=a.causal,
        max_attn_len=a.max_attn_len,
        contextual_seq_len=a.contextual_seq_len,
        min_full_attn_seq_len=a.min_full_attn_seq_len,
    )


def _results(a: meta.Forward) -> meta.Results:
    normed_x, stats = norm(_norm_arguments(a))
    uvqk = _project(a, normed_x)
    u, *qkv = _split(a, uvqk)
    attn = attention(_attention_arguments(a, qkv)).out
    # Autograd forbids writing in place to a view that was made inside its function.
    attn = _side_by_side(attn, internals.unsafe_view)
    return meta.Results(u=silu(u), attn=attn, uvqk=uvqk, normed_x=normed_x, stats=stats)


def _attention_backward_arguments(
    a: meta.Backward, qkv: Sequence[Tensor], dattn: Tensor
) -> attention_meta.Backward:
    return attention_meta.Backward(
        **fields.by_name(_attention_arguments(a, qkv)),
        dout=_by_head(a, dattn),
        needs=attention_backward.results(q=True, k=True, v=True),
    )


def _duvqk_in_place(a: meta.Backward, uvqk: Tensor) -> Tensor:
    """Each part is written straight into its columns."""
    duvqk = (torch.zeros_like if a.du is None or a.dattn is None else torch.empty_like)(uvqk)
    (u, *qkv), (du, *dqkv) = _split(a, uvqk), _split(a, duvqk)
    if a.du is not None:
        torch.ops.aten.silu_backward.grad_input(a.du, u, grad_input=du)
    if a.dattn is not None:
        arguments = _attention_backward_arguments(a, qkv, a.dattn)
        attention_backward.execute(arguments, into=attention_meta.Gradients(*dqkv))
        if a.silu_qkv:
            for grad, t in zip(dqkv, qkv, strict=True):
                torch.ops.aten.silu_backward.grad_input(grad, t, grad_input=grad)
    return duvqk if a.duvqk is None else duvqk.add_(a.duvqk)


def _duvqk_out_of_place(a: meta.Backward, uvqk: Tensor) -> Tensor:
    u, *qkv = _split(a, uvqk)
    du = torch.zeros_like(u) if a.du is None else activate_grad(a.du, u, "silu")
    dqkv: Any = map(torch.zeros_like, qkv)
    if a.dattn is not None:
        dqkv = attention_backward(_attention_backward_arguments(a, qkv, a.dattn))
    activation = "silu" if a.silu_qkv else "none"
    dq, dk, dv = [
        _side_by_side(activate_grad(grad, t, activation)) for grad, t in zip(dqkv, qkv, strict=True)
    ]
    duvqk = torch.cat([du, dv, dq, dk], 1)
    return duvqk if a.duvqk is None else duvqk + a.duvqk


def _norm_gradients(a: meta.Backward, duvqk: Tensor) -> norm_meta.Gradients:
    if not a.needs_norm_backward:
        return norm_meta.Gradients(x=None, weight=None, bias=None)
    needs = norm_backward.results(x=a.needs.x, weight=a.needs.norm_weight, bias=a.needs.norm_bias)
    dy = duvqk @ a.uvqk_weight.T
    return norm_backward(
        norm_meta.Backward(**fields.by_name(_norm_arguments(a)), stats=a.stats, dy=dy, needs=needs)
    )


def _gradients(a: meta.Backward, duvqk_of: Callable[[meta.Backward, Tensor], Tensor]) -> meta.Gradients:
    normed_x: Any = a.normed_x
    if normed_x is None and (a.uvqk is None or a.needs.uvqk_weight):
        normed_x = norm(_norm_arguments(a)).y
    duvqk = duvqk_of(a, _project(a, normed_x) if a.uvqk is None else a.uvqk)
    of_norm = _norm_gradients(a, duvqk)
    return meta.Gradients(
        x=of_norm.x,
        norm_weight=of_norm.weight,
        norm_bias=of_norm.bias,
        uvqk_weight=normed_x.T @ duvqk if a.needs.uvqk_weight else None,
        uvqk_bias=duvqk.sum(0) if a.needs.uvqk_bias else None,
    )


def _without_recomputed(a: meta.Forward, results: Any) -> tuple[meta.Forward, Any]:
    uvqk, normed_x = (
        None if a.recompute_uvqk else results.uvqk,
        None if a.recompute_normed_x else results.normed_x,
    )
    return a, results._replace(uvqk=uvqk, normed_x=normed_x)


project_and_attend = CompoundForward("_hstu_project_and_attend", meta.Forward, meta.Results, compose=_results)
project_and_attend_backward = CompoundBackward(
    "_hstu_project_and_attend_backward",
    meta.Backward,
    meta.Gradients,
    compose=lambda a: _gradients(a, _duvqk_in_place),
    # What was saved is computed again, this time with a graph.
    formula=lambda a: _gradients(dataclasses.replace(a, normed_x=None, uvqk=None), _duvqk_out_of_place),
)
register_gradient(
    project_and_attend,
    project_and_attend_backward,
    no_gradient=("seq_offsets", "num_targets"),
    amend_saved=_without_recomputed,
)


def _checked_and_cast(a: AnyProjection) -> AnyProjection:
    meta.check(a)
    dtype = product_dtype(a.x)
    a.uvqk_weight = a.uvqk_weight.to(dtype)
    a.uvqk_bias = None if a.uvqk_bias is None else a.uvqk_bias.to(dtype)
    return a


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
    )
    a = _checked_and_cast(a)
    # Autograd forbids writing in place to a split's views. Here it is safe: nothing saves their columns.
    u, *qkv = _split(a, _project(a, norm(_norm_arguments(a)).y), internals.unsafe_view)
    return silu(u), *_activate(a, qkv)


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
    )
    results = project_and_attend(_checked_and_cast(a))
    if not prefill:
        return results.u, results.attn, None, None
    # Slices, because DTensor cannot differentiate a split whose other parts go unused.
    k = results.uvqk[:, -num_heads * attn_dim :]
    v = results.uvqk[:, num_heads * hidden_dim : 2 * num_heads * hidden_dim]
    return results.u, results.attn, *_activate(a, [_by_head(a, k), _by_head(a, v)])
