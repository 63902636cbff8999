"""The whole layer's backward. Its order, and where it writes, keep the peak of memory low."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...library.compound_op import CompoundBackward
from ...meta import mul_dropout as gate_meta
from ...meta.hstu import layer as meta
from ..mul_dropout import mul_dropout, mul_dropout_backward
from . import projection
from .layer_forward import forward, gate_arguments
from .layer_output import dout_for_matmuls
from .uvqk_views import u_and_vqk

_WIDEST_WITH_Y = 4096  # of u. A wider gate's backward spills registers if it also writes y.


def _empty_like_if(needed: bool, like: Any) -> Tensor | None:
    return like.new_empty(like.shape) if needed else None


def _room_for_dattn(a: meta.Backward, u: Tensor) -> Tensor:
    """A recomputed u has no other reader. With an uneven gap, though, the gate would add in another order."""
    has_even_gap = (u.stride(0) - u.shape[1]) % 16 == 0
    return u if a.uvqk is None and has_even_gap else u.new_empty(u.shape)


def through_gate(
    a: meta.Backward, u: Tensor, dy: Tensor, room: projection.Room, needs_y: bool = False
) -> Any:
    of_weight, of_bias, has_room = a.needs.output_norm_weight, a.needs.output_norm_bias, room.du is not None
    needs = mul_dropout_backward.results(True, True, of_weight, of_bias, room.sums is not None, needs_y)
    arguments = gate_arguments(
        a, a.attn, u, gate_meta.Backward, stats=a.gate_stats, dy=dy, needs=needs, writes_slices=has_room
    )
    if not has_room:
        return mul_dropout_backward(arguments)
    dweight, dbias = (
        _empty_like_if(of_weight, a.output_norm_weight),
        _empty_like_if(of_bias, a.output_norm_bias),
    )
    into = gate_meta.Gradients(
        _room_for_dattn(a, u), room.du, dweight, dbias, room.du_sums, dy if needs_y else None
    )
    return mul_dropout_backward.execute(arguments, into)


def _room_for_duvqk_and_dy(a: meta.Backward) -> tuple[Tensor, Tensor]:
    """dy lies in the columns after du's, which attention overwrites once the gate has read them."""
    u_width = a.num_heads * a.hidden_dim
    uvqk_width, y_width = a.uvqk_weight.shape[1], a.output_weight.shape[0]
    room = a.uvqk_weight.new_empty((a.x.shape[0], max(uvqk_width, u_width + y_width)))
    return room.narrow(1, 0, uvqk_width), room.narrow(1, u_width, y_width)


def _y_can_replace_dy(a: meta.Backward) -> bool:
    """If its rows are not aligned there, cuBLAS adds in another order than for a saved y."""
    u_width = a.num_heads * a.hidden_dim
    return u_width <= _WIDEST_WITH_Y and u_width % 8 == 0 and a.uvqk_weight.shape[1] % 8 == 0


def _gradients(a: meta.Backward, in_place: bool = True) -> meta.Gradients:
    dout = dout_for_matmuls(a) if a.rounded_dout is None else a.rounded_dout
    if a.uvqk is None:
        a.normed_x = projection.normed_x_of(a)  # once, for both of its products
    uvqk, a.silu_vqk = projection.projection_of(a, a.silu_vqk)
    u, vqk = u_and_vqk(a, uvqk)
    doutput_weight = None
    needs_y = a.needs.output_weight and a.y is None and _y_can_replace_dy(a)
    if a.needs.output_weight and not needs_y:
        doutput_weight = (mul_dropout(gate_arguments(a, a.attn, u)).y if a.y is None else a.y).T @ dout
    a.y = None

    duvqk, dy = _room_for_duvqk_and_dy(a) if in_place else (None, None)
    room = projection.Room() if duvqk is None else projection.room_in(a, duvqk)
    of_gate = through_gate(a, u, torch.mm(dout, a.output_weight.T, out=dy), room, needs_y)
    if needs_y:
        doutput_weight = of_gate.y.T @ dout
    a.attn = None
    duvqk, tables = projection.through_attention(a, vqk, a.silu_vqk, of_gate.u, of_gate.x, room)
    duvqk_bias = duvqk.sum(0) if a.needs.uvqk_bias and not in_place else room.sums
    doutput_norm_weight, doutput_norm_bias = of_gate.weight, of_gate.bias
    a.uvqk = a.silu_vqk = None
    del uvqk, u, vqk, of_gate

    duvqk_weight = projection.normed_x_of(a).T @ duvqk if a.needs.uvqk_weight else None
    a.normed_x = None
    dnormed_x = duvqk @ a.uvqk_weight.T if a.needs_norm_backward else None
    del duvqk, dy, room
    of_norm: Any = projection.norm_gradients(a, dnormed_x, dskip=a.dout, needs_sums=a.needs.output_bias)
    return meta.Gradients(
        x=of_norm.x,
        norm_weight=of_norm.weight,
        norm_bias=of_norm.bias,
        uvqk_weight=duvqk_weight,
        uvqk_bias=duvqk_bias,
        output_norm_weight=doutput_norm_weight,
        output_norm_bias=doutput_norm_bias,
        output_weight=doutput_weight,
        output_bias=_rounded_like(a.output_bias, of_norm.dskip_sums),
        position_bias=tables.position_bias,
        time_bias=tables.time_bias,
    )


def _rounded_like(bias: Any, sums: Tensor | None) -> Tensor | None:
    return None if sums is None else sums.to(bias.dtype)


def _differentiable_gradients(a: meta.Backward) -> meta.Gradients:
    """What was saved is computed again, this time with a graph."""
    saved = {name: result for name, result in forward(a)._asdict().items() if name != "out"}
    return _gradients(dataclasses.replace(a, **saved), in_place=False)


def _output_weight_first(a: Any) -> meta.Gradients:
    dout = dout_for_matmuls(a)
    doutput_weight = a.y.T @ dout
    rest = dataclasses.replace(a, y=None, rounded_dout=dout, needs=a.needs._replace(output_weight=False))
    return layer_backward(rest)._replace(output_weight=doutput_weight)


def _traced_as(a: meta.Backward) -> Callable[[meta.Backward], meta.Gradients] | None:
    """A compiled graph holds an op's arguments until it returns, so y is used ahead of the op."""
    return _output_weight_first if a.y is not None and a.needs.output_weight else None


layer_backward: CompoundBackward[meta.Backward, meta.Gradients] = CompoundBackward(
    "_hstu_layer_backward",
    meta.Backward,
    meta.Gradients,
    compose=_gradients,
    formula=_differentiable_gradients,
    traced_as=_traced_as,
)
