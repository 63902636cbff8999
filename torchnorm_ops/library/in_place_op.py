"""A private op that writes to one of its arguments, in any dtype, and has no results and no gradient."""

from collections.abc import Callable
from typing import Any

import torch

from .. import internals
from ..meta.common import Mutated
from . import kernel_op, onnx
from .private import Arguments, Results


class InPlaceOp(kernel_op.KernelOp[Arguments, Results]):
    """Inductor calls the op, since it would copy a view that a traced kernel writes to.

    Packages and decomposed programs, which must do without the op, get the function `traced`.
    """

    def __init__(self, *args: Any, traced: Callable[[Arguments], None], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._traced = traced
        (self._written,) = [p.name for p in self.parameters if p.annotation is Mutated]

    def reference(self, a: Arguments) -> Results:
        results = self.fake(a)
        with torch.no_grad():
            self._formula(a)
        return results

    def _has_kernels(self, a: Arguments) -> bool:
        written = getattr(a, self._written)
        return written.element_size() <= 8 and kernel_op.device_runs_kernels(written)

    def _differentiably(self, run: Callable[[Arguments], Results], a: Arguments) -> Results:
        written = getattr(a, self._written)
        if written.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{self._written} must not require a gradient, since none passes through it")
        results = run(a)
        torch.autograd.graph.increment_version(
            written
        )  # so that autograd notices, if it has saved the tensor
        return results

    def _in_its_place(self, a: Arguments) -> Callable[[Arguments], Results] | None:
        if onnx.is_exporting():
            onnx.check_exportable(a)
        internals.teach_inductor_storage_offsets()
        return (
            self._trace if internals.export_keeps_custom_ops() or internals.building_aot_package() else None
        )

    def _trace(self, a: Arguments) -> Results:
        results = self.fake(a)
        self._traced(a)
        return results
