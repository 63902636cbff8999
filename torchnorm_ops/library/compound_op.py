"""A private op built from other ops, for the sake of a backward that chooses what is saved."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..meta.common import Results
from . import sharding
from .private import Implementation, PrivateOp


class CompoundForward(PrivateOp):
    def __init__(
        self, name: str, arguments: type, returns: str, compose: Implementation, shard: sharding.Rule | None
    ) -> None:
        self.compose = compose
        super().__init__(name, arguments, returns, shard)

    def execute(self, a: Any) -> Results:
        with internals.without_autocast():
            return self.compose(a)

    fake = reference = execute

    def for_compiler(self, a: Any) -> Implementation | None:
        return self.execute


class CompoundBackward(PrivateOp):
    """`execute` may write in place. `reference` differentiates the forward instead."""

    def __init__(
        self,
        name: str,
        arguments: type,
        returns: str,
        fake: Implementation,
        execute: Implementation,
        reference: Implementation,
    ) -> None:
        self._allocate, self._compute, self._formula = fake, execute, reference
        super().__init__(name, arguments, returns, None)

    def fake(self, a: Any) -> Results:
        return self._allocate(a)

    def execute(self, a: Any) -> Results:
        with internals.without_autocast():
            return self.fake(a) if a.lead.is_meta else self._compute(a)

    def reference(self, a: Any) -> Results:
        with internals.without_autocast():
            return self._formula(a)

    def for_compiler(self, a: Any) -> Implementation | None:
        # Inlined, a recomputation would be merged with the forward's, and its result saved after all.
        return None


def pull_back(compose: Implementation, a: Any, grads: Results) -> Results:
    """Gradients of `compose(a)` for the leading fields of `a`, themselves differentiable."""
    fields = [field.name for field in dataclasses.fields(a)[: len(a.needs)]]
    wanted = {name: getattr(a, name) for name, need in zip(fields, a.needs, strict=True) if need}

    def run(inputs: dict[str, Tensor]) -> list[Tensor | None]:
        results = compose(dataclasses.replace(a, **inputs))
        return [result for result, grad in zip(results, grads, strict=False) if grad is not None]

    (found,) = torch.func.vjp(run, wanted)[1]([grad for grad in grads if grad is not None])
    return tuple(found.get(name) for name in fields)
