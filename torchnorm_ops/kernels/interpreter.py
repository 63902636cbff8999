"""Triton's interpreter, which `TRITON_INTERPRET=1` turns on."""

from typing import Any

import numpy
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret


def _allow_run_time_loop_bounds() -> None:
    """Triton 3.6 calls `int` on a one-element array there, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_with_index


def _add_in_a_tree() -> None:
    """As a GPU does. Except along a dense axis, NumPy adds in sequence, which errs far more."""
    from triton.runtime import interpreter

    def add(reduction: Any, tensor: Any) -> Any:
        values, axis = tensor.handle.data, reduction.axis
        if axis is not None:
            values = values.swapaxes(axis, -1).copy().swapaxes(axis, -1)
        return reduction.to_tensor(numpy.sum(values, axis, keepdims=reduction.keep_dims), tensor.dtype)

    interpreter.ReduceOps.sum = add


if INTERPRETED:
    _add_in_a_tree()
    if triton.__version__.startswith("3.6"):
        _allow_run_time_loop_bounds()
