"""The two ways to run the steps of an HSTU layer's forward, which `layer_forward.py` lists once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...library.kernel_op import KernelOp


class Steps:
    """As ordinary ops, which can be traced and differentiated. They allocate their own results."""

    def run(self, op: KernelOp[Any, Any], arguments: Any, *into: Tensor | None) -> Any:
        return op(arguments)

    def add_matmul(self, skip: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        """skip + y @ weight, in the dtype of the skip."""
        return torch.addmm(skip, y, weight) if skip.dtype == y.dtype else (skip + y @ weight).to(skip.dtype)


AS_OPS = Steps()


class PreparedSteps(Steps):
    """Straight into given buffers, for calls with one key. What the first call finds out serves the rest.

    That saves about 25 µs of host time, which each op would spend on its own key and sizes.
    """

    def __init__(self) -> None:
        self._runs: dict[KernelOp[Any, Any], Callable[..., Any]] = {}
        self._adds_in_float32: bool | None = None

    def run(self, op: KernelOp[Any, Any], arguments: Any, *into: Tensor | None) -> Any:
        if op not in self._runs:
            self._runs[op] = op.prepared_for(arguments)
        return self._runs[op](arguments, op.results(*into))

    def add_matmul(self, skip: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        """In place."""
        if skip.dtype == y.dtype:
            return skip.addmm_(y, weight)
        if self._adds_in_float32 is None:
            self._adds_in_float32 = skip.dtype == torch.float32 and _is_ampere_or_later(skip)
        # With that flag, PyTorch refuses a float32 result.
        sums_in_float16 = y.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
        if self._adds_in_float32 and not sums_in_float16:
            return torch.addmm(skip, y, weight, out_dtype=torch.float32, out=skip)
        return skip.add_(torch.mm(y, weight, out=y.new_empty(skip.shape)))  # `out` keeps autocast away


def _is_ampere_or_later(tensor: Tensor) -> bool:
    is_nvidia = tensor.is_cuda and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(tensor.device) >= (8, 0)
