"""The op for an HSTU layer's last rows, and its backward."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ...library.autograd import register_gradient
from ...library.compound_op import CompoundBackward, CompoundForward
from ...library.lowering import INLINED
from ...meta import jagged as jagged_meta
from ...meta.hstu import attention as attention_meta
from ...meta.hstu import last_rows as meta
from ...meta.hstu.layer import Gradients
from ...meta.hstu.layer_steps import SiluBackward
from ..jagged import slice_backward
from ..mul_dropout import mul_dropout
from ..norm import norm
from . import projection
from .attention import attention_backward
from .last_rows_forward import (
    Projected,
    attention_arguments,
    forward,
    halves,
    last_of,
    projections,
    without_padding,
)
from .layer_forward import gate_arguments
from .layer_gradients import through_gate
from .layer_output import dout_for_matmuls
from .layer_steps import silu_backward
from .projection import norm_arguments, norm_gradients, project
from .uvqk_views import by_head, side_by_side


def _as_uvqk(a: meta.Forward, uq: Tensor, vk: Any) -> Tensor:
    (u, q), (v, k) = halves(a, uq), halves(a, vk)
    return torch.cat([u, v, q, k], -1)


def _through_attention(a: meta.Backward, found: Projected, dattn: Tensor, in_place: bool) -> tuple[Any, ...]:
    """The gradients of the columns q and [v | k], and all that attention's backward gave."""
    needs = attention_backward.results(
        True, True, True, a.needs.position_bias, a.needs.time_bias, gradient_sums=a.needs.uvqk_bias
    )
    before_silu = found.vk.contiguous() if a.silu_qkv else None
    arguments = attention_arguments(
        a,
        found,
        attention_meta.Backward,
        dout=by_head(a, dattn),
        before_silu=before_silu,
        needs=needs,
    )
    if in_place:
        dvk = found.vk.new_empty(found.vk.shape)
        dv, dk = [by_head(a, half) for half in halves(a, dvk)]
        sums = dvk.new_empty(dvk.shape[1]) if a.needs.uvqk_bias else None
        tables = projection.table_gradients(a, Tensor.new_empty)
        into = attention_meta.Gradients(dvk.new_empty(arguments.q.shape), dk, dv, *tables, sums)
        grads: Any = attention_backward.execute(arguments, into)
    else:
        grads = attention_backward(arguments)
        dvk = torch.cat([side_by_side(grads.v), side_by_side(grads.k)], 1)
    dq = side_by_side(grads.q)
    if a.silu_qkv:
        of_q = silu_backward.results(x=True, dx_sums=False)
        dq = silu_backward(SiluBackward(halves(a, found.uq)[1], dy=dq, needs=of_q)).x  # type: ignore[assignment]
    return dq, dvk, grads


def _added_to_its_rows(a: meta.Backward, of_queries: Tensor, dx: Tensor, in_place: bool) -> Tensor:
    where = last_of(a, a.seq_offsets, a.x.shape[0])
    arguments = jagged_meta.SliceBackward(of_queries, slice_backward.results(True), addend=dx, **where)
    return (
        slice_backward.execute(arguments, jagged_meta.Gradients(dx))
        if in_place
        else slice_backward(arguments)
    ).values


def _gradients(given: meta.Backward, in_place: bool = True) -> Gradients:
    # The whole layer's steps read only fields that this op has too.
    a: Any = dataclasses.replace(given, dout=without_padding(given, given.dout))
    needs, (queries, keys) = a.needs, projections(a)
    normed_queries, query_stats = norm(norm_arguments(queries))
    normed_x = projection.normed_x_of(a)
    if a.uq is None or a.vk is None:
        found = Projected(*project(queries, normed_queries), *project(keys, normed_x))
    else:
        found = Projected(a.uq, a.silu_q, a.vk, a.silu_vk)
    u, dout = halves(a, found.uq)[0], dout_for_matmuls(a)
    doutput_weight = None
    if needs.output_weight:
        doutput_weight = (mul_dropout(gate_arguments(a, a.attn, u)).y if a.y is None else a.y).T @ dout

    of_gate = through_gate(a, u, dout @ a.output_weight.T, projection.Room())
    dq, dvk, of_attention = _through_attention(a, found, of_gate.x, in_place)
    duq = torch.cat([of_gate.u, dq], 1)
    del found, u
    duvqk_weight = _as_uvqk(a, normed_queries.T @ duq, normed_x.T @ dvk) if needs.uvqk_weight else None
    del normed_x

    on_queries, is_needed = dataclasses.replace(a, x=queries.x, stats=query_stats), a.needs_norm_backward
    of_queries: Any = norm_gradients(on_queries, duq @ queries.uvqk_weight.T if is_needed else None, a.dout)
    of_keys: Any = norm_gradients(a, dvk @ keys.uvqk_weight.T if is_needed else None)
    return Gradients(
        x=_added_to_its_rows(a, of_queries.x, of_keys.x, in_place) if needs.x else None,
        norm_weight=of_keys.weight + of_queries.weight if needs.norm_weight else None,
        norm_bias=of_keys.bias + of_queries.bias if needs.norm_bias else None,
        uvqk_weight=duvqk_weight,
        uvqk_bias=_as_uvqk(a, duq.sum(0), of_attention.gradient_sums) if needs.uvqk_bias else None,
        output_norm_weight=of_gate.weight,
        output_norm_bias=of_gate.bias,
        output_weight=doutput_weight,
        output_bias=_column_sums(a.dout, like=a.output_bias) if needs.output_bias else None,
        position_bias=of_attention.position_bias,
        time_bias=of_attention.time_bias,
    )


def _column_sums(values: Tensor, like: Any) -> Tensor:
    return values.sum(0, dtype=torch.promote_types(values.dtype, like.dtype)).to(like.dtype)


def _differentiable_gradients(a: meta.Backward) -> Gradients:
    """What was saved is computed again, this time with a graph."""
    saved = {name: result for name, result in forward(a)._asdict().items() if name != "out"}
    return _gradients(dataclasses.replace(a, **saved), in_place=False)


def _recomputed(a: meta.Forward) -> list[str]:
    return (
        ["normed_x"] * a.recompute_normed_x + [*Projected._fields] * a.recompute_uvqk + ["y"] * a.recompute_y
    )


last_rows = CompoundForward(
    "_hstu_last_rows", meta.Forward, meta.Results, compose=forward, lowering=INLINED.without_onnx()
)
last_rows_backward = CompoundBackward(
    "_hstu_last_rows_backward",
    meta.Backward,
    Gradients,
    compose=_gradients,
    formula=_differentiable_gradients,
)
register_gradient(
    last_rows, last_rows_backward, no_gradient=(*attention_meta.INTEGER_INPUTS, "seed"), unsaved=_recomputed
)
