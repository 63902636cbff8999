"""The second half of an HSTU layer: norm, multiply, dropout, the output projection and the skip."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..library.autocast import product_dtype
from ..library.autograd import register_gradient
from ..library.compound_op import CompoundBackward, CompoundForward, pull_back
from ..library.public import public_op
from ..library.seed import draw_seed
from ..library.sharding import by_rows
from ..meta import layer as meta
from ..meta.checks import check_probability
from ..meta.common import Results, SymInt
from . import gated


def _gate_arguments(a: meta.OutputForward) -> tuple[Any, ...]:
    return (
        a.attn, a.u, a.norm_weight, a.norm_bias, a.seed, a.row_ids, a.p, a.norm_eps, a.heads, a.concat_u,
        a.concat_x, a.silu_u, a.activation,
    )  # fmt: skip


def _gate(a: meta.OutputForward) -> tuple[Tensor, Tensor | None]:
    y, stats = gated.forward(*_gate_arguments(a))
    assert y is not None
    return y.to(a.output_weight.dtype), stats


def _forward(a: meta.OutputForward) -> Results:
    y, _ = _gate(a)
    if a.x.dtype == y.dtype:
        return (torch.addmm(a.x, y, a.output_weight),)
    return ((a.x + y @ a.output_weight).to(a.x.dtype),)


def _backward(a: meta.OutputBackward) -> Results:
    y, stats = _gate(a)
    dout = a.dout.to(y.dtype)
    doutput_weight = y.T @ dout if a.needs[4] else None
    del y  # dy takes its place
    dy = dout @ a.output_weight.T
    return *gated.backward(*_gate_arguments(a), stats, dy, tuple(a.needs[:4])), doutput_weight


def _differentiable_backward(a: meta.OutputBackward) -> Results:
    a.x = torch.zeros_like(a.dout)
    return pull_back(_forward, a, (a.dout,))


def _save_all_but_x(args: tuple[Any, ...], results: Results) -> Sequence[Any]:
    return *args[:5], None, *args[6:]


forward = CompoundForward(
    "_hstu_recomputed_output", meta.OutputForward, "Tensor", _forward, by_rows("attn", "u", "x")
)
backward = CompoundBackward(
    "_hstu_recomputed_output_backward",
    meta.OutputBackward,
    "(Tensor? dattn, Tensor? du, Tensor? dnorm_weight, Tensor? dnorm_bias, Tensor? doutput_weight)",
    fake=meta.output_backward,
    execute=_backward,
    reference=_differentiable_backward,
)
register_gradient(forward, backward, save=_save_all_but_x, skip_connection=True)


@public_op("hstu_compute_output")
def hstu_compute_output(
    attn: Tensor, u: Tensor, x: Tensor, norm_weight: Tensor | None, norm_bias: Tensor | None, norm_eps: float,
    output_weight: Tensor, num_heads: int, linear_dim: int, dropout_ratio: float, training: bool,
    concat_ux: bool = False, group_norm: bool = False, recompute_y_in_backward: bool = False,
    seed: SymInt | None = None, *, concat_u: bool = False, concat_x: bool = False, silu_u: bool = False,
    mul_u_activation_type: str = "none",
) -> Tensor | None:  # fmt: skip
    check_probability("dropout_ratio", dropout_ratio)
    p = dropout_ratio if training else 0.0
    a = meta.OutputForward(
        attn, u, norm_weight, norm_bias, output_weight, x, draw_seed(seed, p, attn), None, p, norm_eps,
        num_heads if group_norm else None, concat_ux or concat_u, concat_ux or concat_x, silu_u,
        mul_u_activation_type,
    )  # fmt: skip
    meta.check_output(a, num_heads, linear_dim)
    a.output_weight = output_weight.to(product_dtype(x))
    if recompute_y_in_backward:
        return forward(*[getattr(a, name) for name in a.__match_args__])[0]
    return _forward(a)[0]
