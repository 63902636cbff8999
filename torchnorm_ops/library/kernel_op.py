"""A private op that is Triton kernels on the GPU, and its reference everywhere else.

A call reaches its kernels in two stages. The first checks the arguments and prepares the launches. It may
depend only on the call's key, by which it is cached. The second checks the remaining sizes, allocates
the results and launches, and is all that a new row count costs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import backends, internals
from ..meta.common import Launch, ShapeAndDtype, empty_on
from . import schema, sharding
from .availability import INTERPRET, gpu_runs_kernels
from .call_key import CallKey, key_function
from .lowering import CALL, EMBEDDED, FORMULA, KERNELS, Lowering
from .private import Arguments, PrivateOp, Results

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
INTERPRETER_DTYPES = (torch.float32, torch.float16)  # its bfloat16 arithmetic is wrong
MOST_KEYS = 1024  # for each op, in case an integer option keeps changing


def device_runs_kernels(tensor: Tensor) -> bool:
    if "triton" in backends.DISABLED:
        return False
    if INTERPRET:
        return tensor.is_cpu or tensor.is_cuda
    return tensor.is_cuda and gpu_runs_kernels(tensor.get_device())


def uses_kernels(first_input: Tensor) -> bool:
    dtypes = INTERPRETER_DTYPES if INTERPRET else KERNEL_DTYPES
    return first_input.dtype in dtypes and device_runs_kernels(first_input)


class KernelOp(PrivateOp[Arguments, Results]):
    """`check` and `allocate` come from `meta`, `formula` from `reference`, and `prepare` from `kernels`.

    `is_traceable` says whether Inductor can trace a call's fastest kernels. If not, the graph calls the op.
    An AOTInductor package without the kernels traces `traced_formula`, if `formula` reads values on the host.
    With `any_dtype`, the kernels do no arithmetic on floats, so they serve whatever has up to 8 bytes.
    """

    def __init__(
        self,
        name: str,
        arguments: type[Arguments],
        results: type[Results],
        *,
        check: Callable[[Arguments], None] = lambda a: None,
        allocate: Callable[[Arguments, Any], Results],
        formula: Callable[[Arguments], Results],
        traced_formula: Callable[[Arguments], Results] | None = None,
        prepare: Callable[[Arguments], Launch],
        is_traceable: Callable[[Arguments], bool] = lambda a: True,
        any_dtype: bool = False,
        lowering: Lowering = EMBEDDED,
        shard: sharding.Rule | None = None,
    ) -> None:
        super().__init__(name, arguments, results, lowering, shard)
        self._any_dtype = any_dtype
        self._check, self._allocate, self._formula, self._prepare = check, allocate, formula, prepare
        self._is_traceable, self._traced_formula = is_traceable, traced_formula or formula
        self.key_of = key_function(self.parameters)
        self.prepared: dict[CallKey | None, Callable[..., Results]] = {}

    def __call__(self, a: Arguments) -> Results:
        run = self.prepared.get(self.key_of(a))
        return super().__call__(a) if run is None else self._differentiably(run, a)

    def execute(self, a: Arguments, into: Results | None = None) -> Results:
        """With `into`, the results are written to those tensors, and no size is checked."""
        return self.prepared_for(a)(a, into)

    def prepared_for(self, a: Arguments) -> Callable[..., Results]:
        """`execute`, for calls with the key of this one."""
        key = self.key_of(a)
        if (run := self.prepared.get(key)) is not None:
            return run
        first = self.first_input(a)
        why_not = None if self._has_kernels(a) else f"it has no kernel for {first.dtype} on {first.device}"
        if not backends.serves("triton", self.name, why_not):
            return self._execute_without_kernels
        self._check(a)
        run = self._prepare_call(a)
        if key is not None:
            if len(self.prepared) >= MOST_KEYS:
                self.prepared.clear()
            self.prepared[key] = run
        return run

    def fake(self, a: Arguments) -> Results:
        self._check(a)
        return self._allocate(a, empty_on(self.first_input(a).device))

    def reference(self, a: Arguments) -> Results:
        self._check(a)
        wanted = self._allocate(a, ShapeAndDtype)
        formula = self._traced_formula if internals.is_packaged(self.first_input(a)) else self._formula
        with internals.without_autocast():
            return self.results._make(map(_conform, formula(a), wanted))

    def _has_kernels(self, a: Arguments) -> bool:
        first = self.first_input(a)
        return (
            first.element_size() <= 8 and device_runs_kernels(first)
            if self._any_dtype
            else uses_kernels(first)
        )

    def _lowering_of(self, a: Arguments) -> Lowering:
        if INTERPRET or not self._has_kernels(a):
            return self.lowering.without_kernels()
        self._check(a)
        return self.lowering if self._is_traceable(a) else self.lowering._replace(compile=CALL)

    def _in_its_place(self, a: Arguments) -> Callable[[Arguments], Results] | None:
        if (form := self._form_of(a)) is KERNELS:  # only then may it ask the GPU, which an export can lack
            form = self._lowering_of(a).current()
        return {KERNELS: self._trace_kernels, FORMULA: self.reference, CALL: None}[form]

    def _prepare_call(self, a: Arguments) -> Callable[..., Results]:
        self._allocate(a, ShapeAndDtype)  # so that a bad size gets its own error, and is not prepared for
        device, allocate, launch = self.first_input(a).device, self._allocate, self._prepare(a)
        gpu = device.index if device.type == "cuda" else None
        empty = empty_on(device) if gpu is None else internals.empty_on_current_gpu

        def run(a: Arguments, into: Results | None = None) -> Results:
            if gpu is not None and gpu != internals.current_cuda_device():
                with torch.cuda.device(gpu):
                    return run(a, into)
            results = into or allocate(a, empty)
            launch(a, results, empty)
            return results

        return run

    def _execute_without_kernels(self, a: Arguments, into: Results | None) -> Results:
        results = self.fake(a) if self.first_input(a).is_meta else self.reference(a)
        if into is None:
            return results
        for target, result in zip(into, results, strict=True):
            if target is not None:
                target.copy_(result)
        return into

    def _trace_kernels(self, a: Arguments) -> Results:
        """Both stages, with nothing cached. Of the key, only the widths can be symbolic."""
        results = self.fake(a)
        widths = [
            size
            for p in self.parameters
            if (count := schema.fixed_dimensions(p)) and (tensor := getattr(a, p.name)) is not None
            for size in tensor.shape[-count:]
        ]
        with internals.fixed_sizes(widths):
            launch = self._prepare(a)
        launch(a, results, empty_on(self.first_input(a).device))
        return results


def _conform(value: Tensor, wanted: ShapeAndDtype | None) -> Tensor | None:
    if wanted is None:
        return None
    value = value.to(wanted.dtype).contiguous()
    # Where the formula itself is differentiated, autograd may have saved the value, and has to see a write.
    view = internals.unsafe_view if internals.only_values_matter(value) else Tensor.view
    return view(value, wanted.shape)
