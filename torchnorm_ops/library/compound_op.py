"""A private op built from other ops, for the sake of a backward that chooses what is saved."""

from collections.abc import Callable

from .. import internals
from ..meta.common import Empty, allocate_gradients, empty_on
from . import sharding
from .lowering import INLINED, RECOMPUTING, Lowering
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
        allocate: Callable[[Arguments, Empty], Results] = allocate_gradients,
    ) -> None:
        super().__init__(name, arguments, results, RECOMPUTING, shard=None)
        self._compose, self._formula, self._traced_as, self._allocate = compose, formula, traced_as, allocate

    def fake(self, a: Arguments) -> Results:
        return self._allocate(a, empty_on(self.first_input(a).device))

    def execute(self, a: Arguments) -> Results:
        with internals.without_autocast():
            return self.fake(a) if self.first_input(a).is_meta else self._compose(a)

    def reference(self, a: Arguments) -> Results:
        with internals.without_autocast():
            return self._formula(a)

    def _in_its_place(self, a: Arguments) -> Callable[[Arguments], Results] | None:
        return super()._in_its_place(a) or self._traced_as(a)
