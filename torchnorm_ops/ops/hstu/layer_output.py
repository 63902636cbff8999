"""The second half of an HSTU layer: norm, multiply, dropout, the output projection and the skip."""

from types import SimpleNamespace

import torch
from torch import Tensor

from ... import fields
from ...library.autocast import cast, product_dtype
from ...library.autograd import register_gradient
from ...library.compound_op import CompoundBackward, CompoundForward
from ...library.public import public_op
from ...library.seed import draw_seed
from ...library.sharding import by_rows
from ...meta import mul_dropout as gated_meta
from ...meta.checks import check_probability
from ...meta.common import SymInt
from ...meta.hstu import layer
from ...meta.hstu import layer_output as meta
from ..mul_dropout import gated_norm, gated_norm_backward


def _gate_arguments(a: meta.Forward) -> gated_meta.Forward:
    return gated_meta.Forward(
        x=a.attn,
        u=a.u,
        weight=a.norm_weight,
        bias=a.norm_bias,
        seed=a.seed,
        row_ids=a.row_ids,
        p=a.p,
        eps=a.norm_eps,
        heads=a.heads,
        concat_u=a.concat_u,
        concat_x=a.concat_x,
        silu_u=a.silu_u,
        activation=a.activation,
    )


def plus_product(skip: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    return torch.addmm(skip, y, weight) if skip.dtype == y.dtype else (skip + y @ weight).to(skip.dtype)


def _results(a: meta.Forward) -> meta.Results:
    y = cast(gated_norm(_gate_arguments(a)).y, a.output_weight.dtype)
    return meta.Results(plus_product(a.x, y, a.output_weight))


def dout_for_products(a: meta.Backward | layer.Backward) -> Tensor:
    """cuBLAS reads out of bounds if the rows are very far apart."""
    return cast(a.dout, a.output_weight.dtype).contiguous()


def _gradients(a: meta.Backward) -> meta.Gradients:
    gate = _gate_arguments(a)
    y, stats = gated_norm(gate)
    y, dout = cast(y, a.output_weight.dtype), dout_for_products(a)
    doutput_weight = y.T @ dout if a.needs.output_weight else None
    del y  # dy takes its place
    dy = dout @ a.output_weight.T
    needs = gated_norm_backward.results(
        x=a.needs.attn, u=a.needs.u, weight=a.needs.norm_weight, bias=a.needs.norm_bias, du_sums=False
    )
    of_gate = gated_norm_backward(
        gated_meta.Backward(**fields.by_name(gate), stats=stats, dy=dy, needs=needs)
    )
    return meta.Gradients(
        attn=of_gate.x,
        u=of_gate.u,
        norm_weight=of_gate.weight,
        norm_bias=of_gate.bias,
        output_weight=doutput_weight,
    )


recomputed_output = CompoundForward(
    "_hstu_recomputed_output", meta.Forward, meta.Results, compose=_results, shard=by_rows("attn", "u", "x")
)
recomputed_output_backward = CompoundBackward(
    "_hstu_recomputed_output_backward",
    meta.Backward,
    meta.Gradients,
    compose=_gradients,
    formula=_gradients,
)
register_gradient(
    recomputed_output,
    recomputed_output_backward,
    no_gradient=("seed", "row_ids"),
    skip_connection="x",
    amend_saved=lambda a, results: (SimpleNamespace(**fields.by_name(a) | {"x": None}), results),
)


@public_op("hstu_compute_output")
def hstu_compute_output(
    attn: Tensor,
    u: Tensor,
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    norm_eps: float,
    output_weight: Tensor,
    num_heads: int,
    linear_dim: int,
    dropout_ratio: float,
    training: bool,
    concat_ux: bool = False,
    group_norm: bool = False,
    recompute_y_in_backward: bool = False,
    seed: SymInt | None = None,
    *,
    concat_u: bool = False,
    concat_x: bool = False,
    silu_u: bool = False,
    mul_u_activation_type: str = "none",
) -> Tensor:
    """x + y @ output_weight, where y = norm_mul_dropout(attn, u, ...)."""
    check_probability("dropout_ratio", dropout_ratio)
    p = dropout_ratio if training else 0.0
    a = meta.Forward(
        attn,
        u,
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        output_weight=output_weight,
        x=x,
        seed=draw_seed(seed, p, attn),
        p=p,
        norm_eps=norm_eps,
        heads=num_heads if group_norm else None,
        concat_u=concat_ux or concat_u,
        concat_x=concat_ux or concat_x,
        silu_u=silu_u,
        activation=mul_u_activation_type,
    )
    meta.check(a, num_heads, linear_dim)
    a.output_weight = cast(output_weight, product_dtype(x))
    return (recomputed_output(a) if recompute_y_in_backward else _results(a)).out
