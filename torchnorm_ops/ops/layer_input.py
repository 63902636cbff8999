"""The first half of an HSTU layer: norm, projection to u, v, q and k, and attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..library.autocast import product_dtype
from ..library.autograd import register_gradient
from ..library.compound_op import CompoundBackward, CompoundForward, pull_back
from ..library.public import public_op
from ..meta import attention as attention_meta
from ..meta import layer as meta
from ..meta.common import Results, SymInt
from . import attention, norm


def _norm_arguments(a: meta.Projection) -> tuple[Any, ...]:
    return a.x, a.norm_weight, a.norm_bias, a.norm_eps, True, "none", 0.0, False, a.uvqk_weight.dtype


def _project(a: meta.Projection, normed_x: Any) -> Tensor:
    return (
        normed_x @ a.uvqk_weight if a.uvqk_bias is None else torch.addmm(a.uvqk_bias, normed_x, a.uvqk_weight)
    )


def _by_head(a: meta.Projection, t: Tensor) -> Tensor:
    return t.unflatten(1, (a.num_heads, t.shape[1] // a.num_heads))


def _split(a: meta.Projection, uvqk: Tensor) -> tuple[Tensor, ...]:
    """Views of the projection's columns, as u, q, k and v."""
    v_width, qk_width = a.num_heads * a.hidden_dim, a.num_heads * a.attn_dim
    u, v, q, k = uvqk.split([v_width, v_width, qk_width, qk_width], 1)
    return u, _by_head(a, q), _by_head(a, k), _by_head(a, v)


def _activate(a: meta.Projection, qkv: Sequence[Tensor]) -> Sequence[Tensor]:
    return [silu(t) for t in qkv] if a.silu_qkv else qkv


def _attention_arguments(a: meta.AttentionForward, qkv: Sequence[Tensor]) -> tuple[Any, ...]:
    return (
        *_activate(a, qkv), a.seq_offsets, a.num_targets, a.alpha, a.max_seq_len, a.scaling_seqlen, a.causal,
        a.max_attn_len, a.contextual_seq_len, a.min_full_attn_seq_len, False,
    )  # fmt: skip


def _forward(a: meta.AttentionForward) -> Results:
    normed_x, stats = norm.forward(*_norm_arguments(a))
    uvqk = _project(a, normed_x)
    u, *qkv = _split(a, uvqk)
    (attn,) = attention.forward(*_attention_arguments(a, qkv))
    assert attn is not None
    return silu(u), attn.flatten(1), uvqk, normed_x, stats


def _projection_gradient(a: meta.AttentionBackward, uvqk: Tensor) -> Tensor:
    """Each part is written straight into its columns."""
    duvqk = (torch.zeros_like if a.du is None or a.dattn is None else torch.empty_like)(uvqk)
    (u, *qkv), (du, *dqkv) = _split(a, uvqk), _split(a, duvqk)
    if a.du is not None:
        torch.ops.aten.silu_backward.grad_input(a.du, u, grad_input=du)
    if a.dattn is not None:
        dout = _by_head(a, a.dattn)
        arguments: tuple[Any, ...] = (*_attention_arguments(a, qkv), dout, [True] * 3)
        attention.backward.execute_into(attention_meta.Backward(*arguments), tuple(dqkv))
        if a.silu_qkv:
            for grad, t in zip(dqkv, qkv, strict=True):
                torch.ops.aten.silu_backward.grad_input(grad, t, grad_input=grad)
    return duvqk if a.duvqk is None else duvqk.add_(a.duvqk)


def _backward(a: meta.AttentionBackward) -> Results:
    normed_x: Any = a.normed_x
    if normed_x is None and (a.uvqk is None or a.needs[3]):
        normed_x = norm.forward(*_norm_arguments(a))[0]
    duvqk = _projection_gradient(a, _project(a, normed_x) if a.uvqk is None else a.uvqk)
    norm_grads: Results = (None, None, None)
    if any(a.needs[:3]):
        norm_grads = norm.backward(*_norm_arguments(a), a.stats, duvqk @ a.uvqk_weight.T, tuple(a.needs[:3]))
    return *norm_grads, normed_x.T @ duvqk if a.needs[3] else None, duvqk.sum(0) if a.needs[4] else None


def _save_unless_recomputed(args: tuple[Any, ...], results: Results) -> Sequence[Any]:
    a, (uvqk, normed_x, stats) = meta.AttentionForward(*args), results[2:]
    return *args, None if a.recompute_uvqk else uvqk, None if a.recompute_normed_x else normed_x, stats


forward = CompoundForward(
    "_hstu_project_and_attend",
    meta.AttentionForward,
    "(Tensor u, Tensor attn, Tensor uvqk, Tensor normed_x, Tensor stats)",
    _forward,
    shard=None,
)
backward = CompoundBackward(
    "_hstu_project_and_attend_backward",
    meta.AttentionBackward,
    "(Tensor? dx, Tensor? dnorm_weight, Tensor? dnorm_bias, Tensor? duvqk_weight, Tensor? duvqk_bias)",
    fake=meta.attention_backward,
    execute=_backward,
    reference=lambda a: pull_back(_forward, a, (a.du, a.dattn, a.duvqk)),
)
register_gradient(forward, backward, differentiable=3, save=_save_unless_recomputed)


def _checked_and_cast(a: meta.Projection) -> meta.Projection:
    meta.check_projection(a)
    dtype = product_dtype(a.x)
    a.uvqk_weight = a.uvqk_weight.to(dtype)
    a.uvqk_bias = None if a.uvqk_bias is None else a.uvqk_bias.to(dtype)
    return a


@public_op("hstu_compute_uqvk", "(Tensor u, Tensor q, Tensor k, Tensor v)")
def hstu_compute_uqvk(
    x: Tensor, norm_weight: Tensor | None, norm_bias: Tensor | None, norm_eps: float, num_heads: int,
    attn_dim: int, hidden_dim: int, uvqk_weight: Tensor, uvqk_bias: Tensor | None, *, silu_qkv: bool = False,
) -> Results:  # fmt: skip
    a = _checked_and_cast(meta.Projection(
        x, norm_weight, norm_bias, uvqk_weight, uvqk_bias, norm_eps, num_heads, attn_dim, hidden_dim, silu_qkv
    ))  # fmt: skip
    u, *qkv = _split(a, _project(a, norm.forward(*_norm_arguments(a))[0]))
    return silu(u), *_activate(a, qkv)


@public_op("hstu_preprocess_and_attention", "(Tensor u, Tensor attn, Tensor? k, Tensor? v)")
def hstu_preprocess_and_attention(
    x: Tensor, norm_weight: Tensor | None, norm_bias: Tensor | None, norm_eps: float, num_heads: int,
    attn_dim: int, hidden_dim: int, uvqk_weight: Tensor, uvqk_bias: Tensor | None, max_seq_len: SymInt,
    seq_offsets: Tensor, attn_alpha: float, causal: bool, num_targets: Tensor | None, max_attn_len: int,
    contextual_seq_len: int, recompute_uvqk_in_backward: bool, recompute_normed_x_in_backward: bool,
    sort_by_length: bool, prefill: bool = False, *, min_full_attn_seq_len: int = 0,
    scaling_seqlen: SymInt = -1, silu_qkv: bool = False,
) -> Results:  # fmt: skip
    a = _checked_and_cast(meta.Projection(
        x, norm_weight, norm_bias, uvqk_weight, uvqk_bias, norm_eps, num_heads, attn_dim, hidden_dim, silu_qkv
    ))  # fmt: skip
    u, attn, uvqk, _, _ = forward(
        x, norm_weight, norm_bias, a.uvqk_weight, a.uvqk_bias, norm_eps, num_heads, attn_dim, hidden_dim,
        silu_qkv, seq_offsets, num_targets, attn_alpha, max_seq_len, scaling_seqlen, causal, max_attn_len,
        contextual_seq_len, min_full_attn_seq_len, recompute_uvqk_in_backward, recompute_normed_x_in_backward,
    )  # fmt: skip
    if not prefill or uvqk is None:
        return u, attn, None, None
    # Slices, because DTensor cannot differentiate a split whose other parts go unused.
    k, v = uvqk[:, -num_heads * attn_dim :], uvqk[:, num_heads * hidden_dim : 2 * num_heads * hidden_dim]
    return u, attn, *_activate(a, [_by_head(a, k), _by_head(a, v)])
