"""A private op that writes to one of its arguments, in any dtype, and has no results and no gradient."""

import dataclasses
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

import torch

from .. import internals
from ..meta.common import Mutated, SymInt
from . import kernel_op, schema
from .lowering import FORMULA, IN_PLACE
from .private import Arguments, Results

_VIEW = [
    Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, annotation=kind)
    for name, kind in (("shape", Sequence[SymInt]), ("strides", Sequence[SymInt]), ("offset", SymInt))
]


class InPlaceOp(kernel_op.KernelOp[Arguments, Results]):
    """For a view, a compiled graph calls a second op, which takes the base and makes the view itself.

    Left to do that, torch 2.11 counts the base's own offset twice. Its FORMULA is the `traced_formula`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, any_dtype=True, lowering=IN_PLACE, **kwargs)
        (self._written,) = [p.name for p in self.parameters if p.annotation is Mutated]
        name = f"{self.name}_view"
        self._view_op = schema.define(name, [*_VIEW, *self.parameters], returns="()")
        schema.LIBRARY.impl(name, self._execute_on_view, "CompositeExplicitAutograd")
        torch.library.register_fake(self._view_op, lambda *args, **kwargs: None, lib=schema.LIBRARY)

    def reference(self, a: Arguments) -> Results:
        results = self.fake(a)
        with torch.no_grad():
            self._formula(a)
        return results

    def _differentiably(self, run: Callable[[Arguments], Results], a: Arguments) -> Results:
        written = getattr(a, self._written)
        if written.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{self._written} must not require a gradient, since none passes through it")
        results = run(a)
        torch.autograd.graph.increment_version(written)  # in case autograd has saved it
        return results

    def _in_its_place(self, a: Arguments) -> Callable[[Arguments], Results] | None:
        form, base = self._form_of(a), internals.base_of(view := getattr(a, self._written))
        if base is not None and internals.merges_inputs(base):
            raise RuntimeError(
                f"{self._written} must not overlap another input of a compiled function, since PyTorch would "
                "use the first call's places in every call: pass one tensor, and take the views inside"
            )
        if form is FORMULA:
            return self._trace_formula
        return None if base is None or base.dtype != view.dtype else self._trace_view_op

    def _functionalized(self, a: Arguments, functionalizer: Any) -> Results:
        return self._trace_formula(a)

    def _trace_formula(self, a: Arguments) -> Results:
        results = self.fake(a)
        self._traced_formula(a)
        return results

    def _trace_view_op(self, a: Arguments) -> Results:
        results, view = self.fake(a), getattr(a, self._written)
        base: Any = internals.base_of(view)
        given = [base if name == self._written else getattr(a, name) for name in self.names]
        strides, offset, _ = internals.place_in_base(view, base)
        self._view_op(view.shape, strides, offset, *given)
        return results

    @internals.not_a_compile_target
    def _execute_on_view(
        self, shape: Sequence[int], strides: Sequence[int], offset: int, *args: Any, **kwargs: Any
    ) -> None:
        a: Any = self.bind(*args, **kwargs)
        base = getattr(a, self._written)
        view = base.as_strided(shape, strides, base.storage_offset() + offset)
        self.execute(dataclasses.replace(a, **{self._written: view}))
