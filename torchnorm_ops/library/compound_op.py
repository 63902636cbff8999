"""A private op built from other ops, for the sake of a backward that chooses what is saved."""

from collections.abc import Callable

from .. import internals
from ..meta.common import allocate_gradients, empty_on
from . import sharding
from .private import Arguments, PrivateOp, Results


class CompoundForward(PrivateOp[Arguments, Results]):
    """Inductor traces `compose`."""

    def __init__(
        self,
        name: str,
        arguments: type[Arguments],
        results: type[Results],
        *,
        compose: Callable[[Arguments], Results],
        shard: sharding.Rule | None = None,
    ) -> None:
        super().__init__(name, arguments, results, shard)
        self._compose = compose

    def execute(self, a: Arguments) -> Results:
        with internals.without_autocast():
            return self._compose(a)

    fake = reference = execute

    def for_compiler(self, a: Arguments) -> Callable[[Arguments], Results] | None:
        return self.execute


class CompoundBackward(PrivateOp[Arguments, Results]):
    """`compose` may write in place. `formula` may not, so that it can be differentiated again.

    Inductor calls the op, unless `traced_as` gives a function to trace in its place. If it saw a
    recomputation, it would merge that with the forward's, and save the result after all.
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
        super().__init__(name, arguments, results, shard=None)
        self._compose, self._formula, self._traced_as = compose, formula, traced_as

    def fake(self, a: Arguments) -> Results:
        return allocate_gradients(a, empty_on(self.first_input(a).device))

    def execute(self, a: Arguments) -> Results:
        with internals.without_autocast():
            return self.fake(a) if self.first_input(a).is_meta else self._compose(a)

    def reference(self, a: Arguments) -> Results:
        with internals.without_autocast():
            return self._formula(a)

    def for_compiler(self, a: Arguments) -> Callable[[Arguments], Results] | None:
        return self._traced_as(a)
