"""The second half of an HSTU layer: norm, multiply, dropout, the output projection and the skip."""

from torch import Tensor

from ... import fields
from ...library.autocast import cast, matmul_dtype
from ...library.autograd import register_gradient
from ...library.compound_op import CompoundBackward, CompoundForward
from ...library.public import public_op
from ...library.rows import Rows
from ...library.sharding import by_rows
from ...meta import mul_dropout as gate_meta
from ...meta.common import SymInt
from ...meta.hstu import layer
from ...meta.hstu import layer_output as meta
from ..mul_dropout import GateOptions, mul_dropout, mul_dropout_backward, set_gate
from .steps import AS_OPS


def _gate_arguments(a: meta.Forward) -> gate_meta.Forward:
    return gate_meta.Forward(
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


def _results(a: meta.Forward) -> meta.Results:
    y = cast("y", mul_dropout(_gate_arguments(a)).y, a.output_weight.dtype)
    return meta.Results(AS_OPS.add_matmul(a.x, y, a.output_weight))


def dout_for_matmuls(a: meta.Backward | layer.Backward) -> Tensor:
    """cuBLAS reads out of bounds if the rows are very far apart."""
    return cast("dout", a.dout, a.output_weight.dtype).contiguous()


def _gradients(a: meta.Backward) -> meta.Gradients:
    gate = _gate_arguments(a)
    y, stats = mul_dropout(gate)
    y, dout = cast("y", y, a.output_weight.dtype), dout_for_matmuls(a)
    doutput_weight = y.T @ dout if a.needs.output_weight else None
    del y  # dy takes its place
    dy = dout @ a.output_weight.T
    needs = mul_dropout_backward.results(
        x=a.needs.attn,
        u=a.needs.u,
        weight=a.needs.norm_weight,
        bias=a.needs.norm_bias,
        du_sums=False,
        y=False,
    )
    of_gate = mul_dropout_backward(
        gate_meta.Backward(**fields.by_name(gate), stats=stats, dy=dy, needs=needs)
    )
    return meta.Gradients(
        attn=of_gate.x,
        u=of_gate.u,
        norm_weight=of_gate.weight,
        norm_bias=of_gate.bias,
        output_weight=doutput_weight,
    )


recomputed_output = CompoundForward(
    "_hstu_recomputed_output",
    meta.Forward,
    meta.Results,
    compose=_results,
    shard=by_rows(Rows(per_row=("attn", "u", "x"), statistics=())),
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
    unsaved=lambda a: ("x",),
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
    **options: GateOptions,
) -> Tensor:
    """x + y @ output_weight, where y = norm_mul_dropout(attn, u, ...)."""
    heads = num_heads if group_norm else None
    a = meta.Forward(attn, u, norm_weight, norm_bias, output_weight, x, norm_eps=norm_eps, heads=heads)
    set_gate(a, attn, dropout_ratio, training, concat_ux, seed, **options)
    meta.check(a, num_heads, linear_dim)
    a.output_weight = cast("output_weight", output_weight, matmul_dtype(x))
    return (recomputed_output(a) if recompute_y_in_backward else _results(a)).out
