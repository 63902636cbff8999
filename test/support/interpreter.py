"""Changes to Triton's interpreter, which the tests need and a user's process never gets."""

import dataclasses

import numpy
import triton
from triton.language import core
from triton.runtime import interpreter


def add_in_a_tree():
    """As a GPU does. Except along a dense axis, NumPy adds in sequence, which errs far more."""

    def add(reduction, tensor):
        values, axis = tensor.handle.data, reduction.axis
        if axis is not None:
            values = values.swapaxes(axis, -1).copy().swapaxes(axis, -1)
        return reduction.to_tensor(numpy.sum(values, axis, keepdims=reduction.keep_dims), tensor.dtype)

    interpreter.ReduceOps.sum = add


def allow_run_time_loop_bounds():
    """Triton 3.6 calls `int` on a one-element array there, which NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_with_index


def keep_comparisons_boolean():
    """It broadcasts a scalar comparison in its operands' dtype, which Triton 3.9 then refuses as a mask."""
    splat = interpreter.InterpreterBuilder.create_splat

    def splat_as_it_is(builder, result_type, scalar):
        if scalar.data.dtype == bool:
            scalar = dataclasses.replace(scalar, dtype=core.int1)
        return splat(builder, result_type, scalar)

    interpreter.InterpreterBuilder.create_splat = splat_as_it_is


def speed_up():
    """Skips chores that take most of its time and change no result."""
    builder, call = interpreter.interpreter_builder, interpreter.InterpretedFunction.__call__
    # Computed, but only checked in debug.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    def call_without_patching_again(function, *args, **kwargs):
        # The launch has patched what ours use. Triton's own use `core`, which the first of them patches.
        patched = function.fn.__module__.startswith("torchnorm_ops") or not core.is_builtin(core.where)
        return function.rewrite()(*args, **kwargs) if patched else call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_without_patching_again


def patch():
    add_in_a_tree()
    keep_comparisons_boolean()
    speed_up()
    if triton.__version__.startswith("3.6."):
        allow_run_time_loop_bounds()
