"""The whole MLP, as one op whose backward keeps only its input and its two projections."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from ... import internals
from ...library import sharding
from ...library.autocast import cast, matmul_dtype
from ...library.autograd import register_gradient
from ...library.compound_op import CompoundBackward, CompoundForward
from ...library.flops import counts
from ...library.public import public_op
from ...library.rows import Rows
from ...meta import norm as norm_meta
from ...meta import residual as residual_meta
from ...meta.mlp import activation as activation_meta
from ...meta.mlp import block as meta
from ...meta.mlp.matmuls import Gated, GateGradients, WithSkip
from ..norm import norm
from ..residual import dropout_add_norm
from .matmuls import activation, gate_gradients, gated, with_skip


def _matrix(rows: Tensor) -> Tensor:
    """Contiguous, because cuBLAS reads out of bounds if the rows are very far apart."""
    rows = rows.contiguous()
    return rows.view(math.prod(rows.shape[:-1]), rows.shape[-1])


def _project(a: meta.Forward, x: Tensor, keeps_projections: bool) -> Any:
    return gated(Gated(x, a.gate_weight, a.up_weight, a.activation, keeps_projections))


def _results(a: meta.Forward) -> meta.Results:
    hidden, gate, up = _project(a, _matrix(a.x), a.keeps_projections)
    if a.skip is None:
        out = hidden @ a.down_weight.T
    else:
        (out,) = with_skip(WithSkip(hidden, a.down_weight, _matrix(a.skip)))
    # Autograd forbids writing in place to a view that was made inside its function.
    return meta.Results(internals.unsafe_view(out, (*a.x.shape[:-1], out.shape[1])), gate, up)


def _x_of(a: meta.Backward) -> Tensor:
    if a.unnormed is None:
        return _matrix(a.x)
    options: Any = dict(eps=a.eps, center=False, weight_offset=a.weight_offset, out_dtype=a.x.dtype)
    return _matrix(norm(norm_meta.Forward(a.unnormed, a.norm_weight, **options)).y)


def _gradients(a: meta.Backward, in_place: bool = True) -> meta.Gradients:
    needs, dout = a.needs, _matrix(cast("dout", a.dout, a.x.dtype))
    if not any(needs):
        return meta.Gradients(None, None, None, None)
    gate, up = a.gate, a.up
    if gate is None or up is None:
        _, gate, up = _project(a, _x_of(a), keeps_projections=True)
    if not a.needs_projections:
        (hidden,) = activation(activation_meta.Forward(gate, up, a.activation))
        return meta.Gradients(None, None, None, down_weight=dout.T @ hidden)
    dgate, dup, hidden = gate_gradients(
        GateGradients(dout, a.down_weight, gate, up, a.activation, recomputes_hidden=needs.down_weight)
    )
    ddown_weight = None if hidden is None else dout.T @ hidden
    del hidden, dout  # memory has peaked

    dx = None
    if needs.x:
        dx = dgate @ a.gate_weight
        dx = internals.unsafe_view(torch.addmm(dx, dup, a.up_weight, out=dx if in_place else None), a.x_shape)
    x: Any = _x_of(a) if needs.gate_weight or needs.up_weight else None
    return meta.Gradients(
        x=dx,
        gate_weight=dgate.T @ x if needs.gate_weight else None,
        up_weight=dup.T @ x if needs.up_weight else None,
        down_weight=ddown_weight,
    )


ROWS = Rows(per_row=("x", "skip", "unnormed"), statistics=("gate", "up"))
TENSOR_PARALLEL = dict(gate_weight=0, up_weight=0, down_weight=1)

mlp = CompoundForward(
    "_gated_mlp",
    meta.Forward,
    meta.Results,
    compose=_results,
    shard=dataclasses.replace(sharding.by_rows(ROWS), inner=TENSOR_PARALLEL),
)
mlp_backward = CompoundBackward(
    "_gated_mlp_backward",
    meta.Backward,
    meta.Gradients,
    compose=_gradients,
    # What was saved is computed again, this time with a graph.
    formula=lambda a: _gradients(dataclasses.replace(a, gate=None, up=None), in_place=False),
    allocate=meta.allocate_gradients,
)
register_gradient(
    mlp,
    mlp_backward,
    no_gradient=("unnormed", "norm_weight"),  # theirs come through x
    skip_connection="skip",
    unsaved=lambda a: ("skip",) if a.unnormed is None else ("skip", "x"),
)


@counts(mlp)
@counts(mlp_backward)
def _flops(a: meta.Forward) -> int:
    rows, projections, outputs = math.prod(a.x.shape[:-1]), 2, 1
    if isinstance(a, meta.Backward):
        rows, outputs = math.prod(a.dout.shape[:-1]), a.needs_projections + a.needs.down_weight
        projections = 2 * (a.needs.x + (a.gate is None)) + a.needs.gate_weight + a.needs.up_weight
    return 2 * rows * (projections * a.gate_weight.numel() + outputs * a.down_weight.numel())


def _has_dtensor_weights(a: meta.Forward) -> bool:
    return sharding.any_dtensor((a.gate_weight, a.up_weight, a.down_weight))


def _check_distributed(**inputs: Tensor | None) -> None:
    """Under `parallelize_module`, a plain input may be the whole tensor or only this rank's rows."""
    for name, rows in inputs.items():
        if rows is not None and not sharding.any_dtensor([rows]):
            raise RuntimeError(f"{name} must be a DTensor like the weights, got a plain tensor")


def _run(a: meta.Forward, dtype: torch.dtype) -> Tensor:
    for name in ("x", *TENSOR_PARALLEL):
        setattr(a, name, cast(name, getattr(a, name), dtype))
    trained = (a.x, a.gate_weight, a.up_weight, a.down_weight)
    a.keeps_projections = torch.is_grad_enabled() and internals.any_requires_grad(*trained)
    return mlp(a).out


@public_op("gated_mlp", rows=Rows(per_row=("x",)))
def gated_mlp(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, *, activation: str = "silu"
) -> Tensor:
    """(act(x @ gate_weight.T)·(x @ up_weight.T)) @ down_weight.T, where act is "silu" or "gelu_tanh"."""
    a = meta.Forward(x, gate_weight, up_weight, down_weight, activation)
    meta.check(a, keeps_width=False)
    if _has_dtensor_weights(a):
        _check_distributed(x=x)
    return _run(a, matmul_dtype(x))


@public_op("rms_norm_mlp", rows=Rows(per_row=("x", "residual")))
def rms_norm_mlp(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    eps: float = 1e-6,
    *,
    activation: str = "silu",
    weight_offset: float = 0.0,
) -> Tensor:
    """s + gated_mlp(RMS(s)·(norm_weight + weight_offset)), where s = x + residual."""
    a, dtype = meta.Forward(x, gate_weight, up_weight, down_weight, activation), matmul_dtype(x)
    meta.check(a, keeps_width=True)
    meta.check_norm(x, norm_weight, eps)
    if is_distributed := _has_dtensor_weights(a):
        _check_distributed(x=x, residual=residual)
    added = residual_meta.Forward(
        x, residual=residual, weight=norm_weight, eps=eps, weight_offset=weight_offset
    )
    added.center, added.prenorm, added.round_sum, added.out_dtype = False, True, True, dtype
    normed = dropout_add_norm(added)
    a.x = normed.out
    if is_distributed:  # each rank may have only a term of the result
        return (normed.total + _run(a, dtype)).to(normed.total.dtype)
    a.skip = a.unnormed = normed.total
    a.norm_weight, a.eps, a.weight_offset = norm_weight, eps, weight_offset
    return _run(a, dtype)
