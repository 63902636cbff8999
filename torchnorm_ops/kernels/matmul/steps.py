"""For each op that is a matmul with an epilogue, which of its arguments go where."""

from typing import Any, NamedTuple

from ...internals import size_hint
from ...meta.mlp import matmuls
from . import epilogues
from .tiles import Setting


class Step(NamedTuple):
    """The op's `x` is the left operand, and its results are what the epilogue writes, in that order."""

    epilogue: Any
    weights: tuple[str, ...]
    transposed: bool
    reads: tuple[str, ...] = ()
    options: tuple[str, ...] = ()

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
}
