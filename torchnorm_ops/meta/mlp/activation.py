"""hidden = act(gate)·up, on matrices of one shape and dtype. Only the MLP's own ops call it."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..checks import check_choice
from ..common import Empty, Needs

ACTIVATIONS = ("silu", "gelu_tanh")


@dataclass(slots=True)
class Forward:
    gate: Tensor
    up: Tensor
    activation: str


class Results(NamedTuple):
    hidden: Tensor


@dataclass(slots=True, kw_only=True)
class Backward(Forward):
    dhidden: Tensor
    needs: Needs

    @property
    def recomputed(self) -> Tensor:
        return self.gate


class Gradients(NamedTuple):
    gate: Tensor | None
    up: Tensor | None
    recomputed: Tensor | None = None  # hidden, which the down projection's gradient needs


def check(a: Forward) -> None:
    check_choice("activation", a.activation, ACTIVATIONS)


def allocate(a: Forward, empty: Empty) -> Results:
    return Results(empty(a.gate.shape, a.gate.dtype))
