"""A private op that is a matmul with an epilogue: one kernel on Hopper, and separate steps elsewhere."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import internals
from ..meta.common import Empty, Launch
from .family import from_kernels
from .kernel_op import KernelOp
from .private import Arguments, Results

_prepare = from_kernels("matmul.choice.prepare")


def run_into(op: KernelOp[Any, Any], arguments: Any, *into: Tensor | None) -> Any:
    """One of the separate steps, in either form."""
    return op(arguments) if into[0] is None else op.execute(arguments, op.results(*into))


class MatmulOp(KernelOp[Arguments, Results]):
    """`separately` runs the steps into the given results. Where those are None, it makes its own.

    That second form is the op's reference, and what a compiler traces.
    """

    def __init__(
        self,
        name: str,
        arguments: type[Arguments],
        results: Any,
        *,
        allocate: Callable[[Arguments, Empty], Results],
        separately: Callable[[Arguments, Results], Results],
    ) -> None:
        no_results = results._make([None] * len(results._fields))

        def launch_separately(a: Arguments, into: Results, empty: Empty) -> None:
            with internals.without_autocast():
                separately(a, into)

        def prepare(a: Arguments) -> Launch:
            return _prepare(a, launch_separately)

        super().__init__(
            name,
            arguments,
            results,
            allocate=allocate,
            formula=lambda a: separately(a, no_results),
            prepare=prepare,
            is_traceable=from_kernels("matmul.choice.is_traceable"),
        )

    def _trace_kernels(self, a: Arguments) -> Results:
        return self.reference(a)
