"""Changes to Triton's interpreter, which the tests need and a user's process never gets."""

import dataclasses
from unittest import mock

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


def remember_types():
    """It works out a type's sizes and NumPy dtype anew for every value, which takes a third of its time."""
    numpy_dtype, make_type, make_tensor = (
        interpreter._get_np_dtype,
        core.block_type.__init__,
        core.tensor.__init__,
    )
    numpy_dtypes, types, tensors = {}, {}, {}

    def remembered_numpy_dtype(dtype):
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = numpy_dtype(dtype)
        return numpy_dtypes[dtype.name]

    def make_type_like_the_first(block, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in types:
            make_type(block, element_ty, shape)
            types[key] = vars(block).copy()
        vars(block).update(types[key], element_ty=element_ty)

    def make_tensor_like_the_first(tensor, handle, type):
        if type.name not in tensors:
            make_tensor(tensor, None, type)
            tensors[type.name] = vars(tensor).copy()
        vars(tensor).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    interpreter._get_np_dtype = remembered_numpy_dtype
    core.block_type.__init__, core.tensor.__init__ = make_type_like_the_first, make_tensor_like_the_first


def programs_in_reverse():
    """In the block, the last program runs first. That shows a race between programs, but not within one."""
    builder = interpreter.interpreter_builder
    set_index = builder.set_grid_idx

    def set_mirrored(*index):
        set_index(*[size - 1 - place for size, place in zip(builder.grid_dim, index, strict=True)])

    return mock.patch.object(builder, "set_grid_idx", set_mirrored)


def patch():
    add_in_a_tree()
    keep_comparisons_boolean()
    speed_up()
    remember_types()
    if triton.__version__.startswith("3.6."):
        allow_run_time_loop_bounds()
