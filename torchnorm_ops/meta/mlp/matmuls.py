"""The MLP's matmuls with epilogues. Only its own ops call them, so no saved program names them."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..common import Empty, Matrix


@dataclass(slots=True)
class Gated:
    x: Tensor
    gate_weight: Matrix
    up_weight: Matrix
    activation: str
    keeps_projections: bool


class GatedResults(NamedTuple):
    hidden: Tensor
    gate: Tensor | None
    up: Tensor | None


def allocate_gated(a: Gated, empty: Empty) -> GatedResults:
    def projection(is_wanted: bool) -> Tensor | None:
        return empty((a.x.shape[0], a.gate_weight.shape[0]), a.x.dtype) if is_wanted else None

    return GatedResults._make(map(projection, (True, a.keeps_projections, a.keeps_projections)))


@dataclass(slots=True)
class GateGradients:
    x: Tensor  # the gradient of the down projection's result
    down_weight: Matrix
    gate: Tensor
    up: Tensor
    activation: str
    recomputes_hidden: bool


class GateGradientsResults(NamedTuple):
    dgate: Tensor
    dup: Tensor
    hidden: Tensor | None


def allocate_gate_gradients(a: GateGradients, empty: Empty) -> GateGradientsResults:
    wanted = (True, True, a.recomputes_hidden)
    return GateGradientsResults._make(empty(a.gate.shape, a.gate.dtype) if one else None for one in wanted)


@dataclass(slots=True)
class WithSkip:
    x: Tensor
    weight: Matrix
    skip: Tensor


class WithSkipResults(NamedTuple):
    out: Tensor


def allocate_with_skip(a: WithSkip, empty: Empty) -> WithSkipResults:
    return WithSkipResults(empty(a.skip.shape, a.skip.dtype))
