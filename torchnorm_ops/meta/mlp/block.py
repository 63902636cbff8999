"""The whole MLP. Its forward op is built from other ops, which allocate its results."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .. import common
from ..checks import (
    check_at_least,
    check_choice,
    check_operand,
    check_rank,
    check_rows,
    check_shape,
    check_vectors,
    require,
)
from ..common import Empty, Needs, ShapeAndDtype
from .activation import ACTIVATIONS


@dataclass(slots=True)
class Forward:
    """x and the three weights have the matmuls' dtype."""

    x: Tensor
    gate_weight: Tensor
    up_weight: Tensor
    down_weight: Tensor
    activation: str = "silu"
    keeps_projections: bool = True  # or else backward computes them again
    skip: Tensor | None = None  # is added to the result, which takes its dtype
    # If x is the RMS norm of this, backward computes x again from these four.
    unnormed: Tensor | None = None
    norm_weight: Tensor | None = None
    eps: float = 1e-6
    weight_offset: float = 0.0


class Results(NamedTuple):
    out: Tensor
    gate: Tensor | None
    up: Tensor | None


@dataclass(slots=True, kw_only=True)
class Backward(Forward):
    """Given `unnormed`, x is an empty tensor of its dtype. The skip is not saved: its gradient is dout."""

    gate: Tensor | None
    up: Tensor | None
    dout: Tensor
    needs: Needs

    @property
    def x_shape(self) -> tuple[int, ...]:
        return (*self.dout.shape[:-1], self.gate_weight.shape[1])

    @property
    def needs_projections(self) -> bool:
        """Whether their gradients are needed."""
        return self.needs.x or self.needs.gate_weight or self.needs.up_weight


class Gradients(NamedTuple):
    x: Tensor | None
    gate_weight: Tensor | None
    up_weight: Tensor | None
    down_weight: Tensor | None


def check(a: Forward, keeps_width: bool) -> None:
    width, device = check_rows("x", a.x), a.x.device
    check_operand("gate_weight", a.gate_weight, device)
    check_operand("up_weight", a.up_weight, device)
    check_operand("down_weight", a.down_weight, device)
    check_rank("gate_weight", a.gate_weight, 2, "[hidden size, width]")
    check_rank("down_weight", a.down_weight, 2, "[width, hidden size]")
    hidden_size = a.gate_weight.shape[0]
    check_shape("gate_weight", a.gate_weight, (hidden_size, width))
    check_shape("up_weight", a.up_weight, (hidden_size, width))
    if keeps_width:
        check_shape("down_weight", a.down_weight, (width, hidden_size))
    require(
        a.down_weight.shape[1] == hidden_size,
        lambda: (
            f"down_weight must have {hidden_size} columns, the hidden size, got {list(a.down_weight.shape)}"
        ),
    )
    check_choice("activation", a.activation, ACTIVATIONS)


def check_norm(x: Tensor, norm_weight: Tensor | None, eps: float) -> None:
    """The norm's own op would use other names in its errors."""
    check_vectors(x.shape[-1], x.device, norm_weight=norm_weight)
    check_at_least("eps", eps, 0)


def allocate_gradients(a: Backward, empty: Empty) -> Gradients:
    return common.allocate_gradients(a, empty, x=ShapeAndDtype(a.x_shape, a.x.dtype))
