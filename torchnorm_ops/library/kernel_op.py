"""A private op that is one Triton kernel on the GPU, and its reference everywhere else."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..meta.common import Results
from . import sharding
from .private import Implementation, PrivateOp

INTERPRET = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on")
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
INTERPRETER_DTYPES = (torch.float32, torch.float16)  # its bfloat16 arithmetic is wrong


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def uses_kernels(lead: Tensor) -> bool:
    if INTERPRET:
        return (lead.is_cpu or lead.is_cuda) and lead.dtype in INTERPRETER_DTYPES
    return lead.is_cuda and lead.dtype in KERNEL_DTYPES and _has_triton()


class KernelOp(PrivateOp):
    """`function`, like "norm.forward", names what `meta`, `reference` and `kernels` each implement."""

    def __init__(
        self, name: str, arguments: type, returns: str, function: str, shard: sharding.Rule | None = None
    ) -> None:
        self._function = function
        self._allocate, self._formula = self._find("meta"), self._find("reference")
        super().__init__(name, arguments, returns, shard)

    def _find(self, package: str) -> Any:
        module, function = self._function.split(".")
        return getattr(importlib.import_module(f"..{package}.{module}", __package__), function)

    @functools.cached_property
    def _launch(self) -> Callable[[Any, Results], None]:
        return self._find("kernels")

    def fake(self, a: Any) -> Results:
        return self._allocate(a)

    def execute(self, a: Any) -> Results:
        if uses_kernels(a.lead):
            return self._run_kernels(a)
        return self.fake(a) if a.lead.is_meta else self.reference(a)

    def execute_into(self, a: Any, results: Results) -> None:
        """Write the results into tensors that the caller provides."""
        if uses_kernels(a.lead):
            self._launch(a, results)
            return
        for result, value in zip(results, self.reference(a), strict=True):
            if result is not None and value is not None:
                result.copy_(value)

    def reference(self, a: Any) -> Results:
        fakes = self.fake(a)
        with internals.without_autocast():
            values = self._formula(a)
        return tuple(_conform(value, fake) for value, fake in zip(values, fakes, strict=True))

    def for_compiler(self, a: Any) -> Implementation | None:
        if uses_kernels(a.lead) and not INTERPRET:
            return self._run_kernels
        # A package has to run where this op is not registered. Otherwise calling it keeps eager's bits.
        return self.reference if internals.building_aot_package() else None

    def _run_kernels(self, a: Any) -> Results:
        results = self._allocate(a)
        self._launch(a, results)
        return results


class RowOp(KernelOp):
    """A kernel op that no global setting affects, so that an eager call can replay an earlier one."""

    @functools.cached_property
    def replayer(self) -> Any:
        from ..kernels.replay import Replayer

        return Replayer(self._execute, self.tensor_slots, self.scalar_slots)

    def __call__(self, *args: Any) -> Results:
        lead = args[0]
        if type(lead) in internals.PLAIN_TYPES and not internals.is_watched() and uses_kernels(lead):
            replay = self.replayer.find(args)
            if replay is not None:
                return self._differentiably(replay, args)
        return super().__call__(*args)

    def _execute_plain(self, *args: Any) -> Results:
        return self.replayer.record(*args) if uses_kernels(args[0]) else self._execute(*args)


def _conform(value: Tensor, fake: Tensor | None) -> Tensor | None:
    if fake is None:
        return None
    return internals.unsafe_view(value.to(fake.dtype).contiguous(), fake.shape)
