"""The MLP's matmuls with epilogues, each written as the separate steps that it stands for."""

import torch

from ...library.family import family
from ...library.flops import counts
from ...library.matmul_op import MatmulOp, run_into
from ...meta.mlp import activation as activation_meta
from ...meta.mlp import matmuls as meta
from ...reference import activation as reference

activation, activation_backward = family(
    "_mlp_activation", activation_meta, reference, kernels="rows.activation"
)


def _gated(a: meta.Gated, into: meta.GatedResults) -> meta.GatedResults:
    gate = torch.mm(a.x, a.gate_weight.T, out=into.gate if a.keeps_projections else into.hidden)
    up = torch.mm(a.x, a.up_weight.T, out=into.up)
    (hidden,) = run_into(activation, activation_meta.Forward(gate, up, a.activation), into.hidden)
    return meta.GatedResults(hidden, gate, up)


def _gate_gradients(a: meta.GateGradients, into: meta.GateGradientsResults) -> meta.GateGradientsResults:
    dhidden = torch.mm(a.x, a.down_weight, out=into.dup)
    needs = activation_backward.results(gate=True, up=True, recomputed=a.recomputes_hidden)
    arguments = activation_meta.Backward(a.gate, a.up, a.activation, dhidden=dhidden, needs=needs)
    return meta.GateGradientsResults(*run_into(activation_backward, arguments, *into))


def _with_skip(a: meta.WithSkip, into: meta.WithSkipResults) -> meta.WithSkipResults:
    return meta.WithSkipResults(torch.add(a.skip, a.x @ a.weight.T, out=into.out))


gated = MatmulOp("_mlp_gated", meta.Gated, meta.GatedResults, allocate=meta.allocate_gated, separately=_gated)
gate_gradients = MatmulOp(
    "_mlp_gated_backward",
    meta.GateGradients,
    meta.GateGradientsResults,
    allocate=meta.allocate_gate_gradients,
    separately=_gate_gradients,
)
with_skip = MatmulOp(
    "_mlp_with_skip",
    meta.WithSkip,
    meta.WithSkipResults,
    allocate=meta.allocate_with_skip,
    separately=_with_skip,
)

counts(gated)(lambda a: 4 * a.x.shape[0] * a.gate_weight.numel())
counts(with_skip)(lambda a: 2 * a.x.shape[0] * a.weight.numel())
