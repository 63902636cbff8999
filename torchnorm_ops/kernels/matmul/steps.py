"""For each op that is a matmul with an epilogue, which of its arguments go where."""

from typing import Any, NamedTuple

from torch import Tensor

from ...internals import size_hint
from ...meta.hstu.layer_steps import ProductAndSilu
from ...meta.mlp import matmuls
from . import epilogues
from .tiles import Setting


class Step(NamedTuple):
    """The op's `x` is the left operand, and its results are what the epilogue writes, in that order."""

    epilogue: Any
    weights: tuple[str, ...]
    transposed: bool
    reads: tuple[str, ...] = ()
    options: tuple[str, ...] = ()  # an integer among them counts columns
    takes_bias: bool = False

    def weights_of(self, a: Any) -> list[Tensor]:
        return [getattr(a, name) for name in self.weights]

    def reads_of(self, a: Any) -> tuple[Tensor, ...]:
        return tuple(getattr(a, name) for name in self.reads)

    def options_of(self, a: Any) -> list[str | int]:
        return [getattr(a, name) for name in self.options]

    def bias_of(self, a: Any) -> tuple[Tensor, ...]:
        return (a.bias,) if self.takes_bias and a.bias is not None else ()

    def setting(self, a: Any) -> Setting:
        width = getattr(a, self.weights[0]).shape[0 if self.transposed else 1]
        return Setting(size_hint(a.x.shape[1]), size_hint(width), len(self.weights), self.transposed)


STEPS = {
    matmuls.Gated: Step(
        epilogues.apply_gate, weights=("gate_weight", "up_weight"), transposed=True, options=("activation",)
    ),
    matmuls.GateGradients: Step(
        epilogues.gate_gradients,
        weights=("down_weight",),
        transposed=False,
        reads=("gate", "up"),
        options=("activation",),
    ),
    matmuls.WithSkip: Step(epilogues.add_skip, weights=("weight",), transposed=True, reads=("skip",)),
    ProductAndSilu: Step(
        epilogues.also_silu,
        weights=("weight",),
        transposed=False,
        options=("plain_columns",),
        takes_bias=True,
    ),
}
