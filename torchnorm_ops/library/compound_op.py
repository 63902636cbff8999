"""A private op built from other ops, for the sake of a backward that chooses what is saved."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..meta.common import allocate_gradients, empty_on
from . import sharding
from .lowering import INLINED, OPAQUE, Lowering
from .private import Arguments, PrivateOp, Results


class CompoundForward(PrivateOp[Arguments, Results]):
    """`compose` is its fake, its reference and what runs."""

    def __init__(
        self,
        name: str,
        arguments: type[Arguments],
        results: type[Results],
        *,
        compose: Callable[[Arguments], Results],
        lowering: Lowering = INLINED,
        shard: sharding.Rule | None = None,
    ) -> None:
        super().__init__(name, arguments, results, lowering, shard)
        self._compose = compose

    def execute(self, a: Arguments) -> Results:
        with internals.without_autocast():
            return self._compose(a)

    fake = reference = execute


class CompoundBackward(PrivateOp[Arguments, Results]):
    """`compose` may write in place. `formula` may not, so that it can be differentiated again.

    A compiled graph calls the op, unless `traced_as` gives a function to trace in its place.
    """

    def __init__(
        self,
        name: str,
        arguments: type[Arguments],
        results: type[Results],
        *,
        compose: Callable[[Arguments], Results],
        formula: Callable[[Arguments], Results],
        traced_as: Callable[[Arguments], Callable[[Arguments], Results] | None] = lambda a: None,
    ) -> None:
        super().__init__(name, arguments, results, OPAQUE, shard=None)
        self._compose, self._formula, self._traced_as = compose, formula, traced_as

    def fake(self, a: Arguments) -> Results:
        return allocate_gradients(a, empty_on(self.first_input(a).device))

    def execute(self, a: Arguments) -> Results:
        with internals.without_autocast():
            return self.fake(a) if self.first_input(a).is_meta else self._compose(a)

    def reference(self, a: Arguments) -> Results:
        with internals.without_autocast():
            return self._formula(a)

    def _in_its_place(self, a: Arguments) -> Callable[[Arguments], Results] | None:
        return super()._in_its_place(a) or self._traced_as(a)


def by_autograd(forward: Callable[[Any], Any], arguments: type[Any]) -> Callable[[Any], Any]:
    """A backward op's formula, which runs `forward` again on those arguments and differentiates its steps."""

    def formula(a: Any) -> Any:
        needed = [name for name in a.needs._fields if getattr(a.needs, name)]
        given = {name: getattr(a, name) for name in arguments.__dataclass_fields__}
        with torch.enable_grad():
            # An alias for each, in case one input is another's source.
            inputs = {name: _differentiable_alias(given[name]) for name in needed}
            results = forward(arguments(**given | inputs))._asdict()
        incoming = {name: getattr(a, f"d{name}", None) for name in results}
        used = [name for name, grad in incoming.items() if grad is not None and results[name].requires_grad]
        found = torch.autograd.grad(
            [results[name] for name in used],
            list(inputs.values()),
            [incoming[name] for name in used],
            create_graph=torch.is_grad_enabled(),
            materialize_grads=True,
        )
        return a.needs._make(map(dict(zip(needed, found, strict=True)).get, a.needs._fields))

    return formula


def _differentiable_alias(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
