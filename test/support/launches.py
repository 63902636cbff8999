"""Watching the kernels that a call launches."""

import contextlib
import functools
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from torchnorm_ops import internals
from torchnorm_ops.kernels.attention.hopper import setting
from torchnorm_ops.kernels.attention.work import tiling
from torchnorm_ops.kernels.runtime.launcher import Launcher
from torchnorm_ops.library import kernel_op


class Launch(NamedTuple):
    kernel: Any
    grid: tuple
    arguments: dict
    options: dict

    @property
    def name(self):
        return self.kernel.fn.__name__


@contextlib.contextmanager
def each_launch_through(function):
    """In the block, every launcher's `launch` is `function`, which also gets the launcher."""
    launch = property(
        lambda launcher: functools.partial(function, launcher),
        lambda launcher, own: vars(launcher).update(launch=own),
    )
    with mock.patch.object(Launcher, "launch", launch, create=True):
        yield


@contextlib.contextmanager
def recorded_launches(start=True):
    """Lists the launches in the block. Unless `start`, they are not made."""
    launches = []

    def record(launcher, grid, *values, **keywords):
        arguments = dict(zip(launcher.positional, values, strict=True)) | keywords
        launches.append(Launch(launcher.kernel, grid, arguments | launcher.constants, launcher.options))
        if start:
            launcher.launch_through_triton(grid, **arguments)

    with each_launch_through(record):
        yield launches


def count_of(kernel_name, launches):
    return sum(launch.name == kernel_name for launch in launches)


@contextlib.contextmanager
def attention_kernel(hopper):
    """In the block, the Hopper kernel serves all the lengths that it can, or none. No full pass is split."""
    with (
        mock.patch.object(setting, "is_faster", lambda *_: hopper),
        mock.patch.object(tiling, "is_small_batch", lambda *_: False),
    ):
        yield


def matmul_kernel(hopper):
    """In the block, the matmul for many rows serves all the numbers of rows that it can, or cuBLAS does."""
    # By name, since a kernel's module notes the GPU's maker when it is imported.
    return mock.patch.multiple(
        "torchnorm_ops.kernels.matmul.choice",
        is_faster=lambda step, setting, rows, sms: hopper and rows > 0,
        is_faster_on_few_rows=lambda *_: False,
    )


def five_products(taken=True):
    """In the block, the Hopper kernel's backward takes five products at any length, or at none."""
    return mock.patch.object(setting, "five_are_faster", lambda *_: taken)


@contextlib.contextmanager
def without_assertions():
    """For the launchers that are made in the block."""
    make = Launcher.__init__

    def make_disarmed(launcher, *args, asserts=False, **kwargs):
        make(launcher, *args, asserts=asserts, **kwargs)
        if asserts:
            launcher.constants["armed"] = 0

    with mock.patch.object(Launcher, "__init__", make_disarmed):
        yield


TRACED = []  # for each traced launch: its launcher, its tensors' and integers' names, and its other arguments


@torch.library.custom_op("normops_test::launch", mutates_args=())
def launch_op(index: int, tensors: list[Tensor], inputs: int, integers: list[int]) -> list[Tensor]:
    """So many of the tensors are inputs, and it returns what the others become."""
    launcher, names, fixed = TRACED[index]
    outputs, grid = [tensor.clone() for tensor in tensors[inputs:]], tuple(integers[:2])
    arguments = dict(zip(names, [*tensors[:inputs], *outputs, *integers[2:]], strict=True))
    launcher.launch_through_triton(grid, **arguments, **fixed)
    return outputs


launch_op.register_fake(lambda index, tensors, inputs, _: [torch.empty_like(t) for t in tensors[inputs:]])


@contextlib.contextmanager
def as_custom_ops():
    """A traced launch becomes an op that runs it, since Inductor takes Triton kernels only for a GPU.

    As there, the graph computes the grid and the arguments, and the constants stay as they were traced.
    """
    allocated, empty_on = [], kernel_op.empty_on

    def noting_empty_on(device):
        def empty(shape, dtype):
            allocated.append(empty_on(device)(shape, dtype))
            return allocated[-1]

        return empty

    def launch(launcher, grid, *values, **keywords):
        arguments = dict(zip(launcher.positional, values, strict=True)) | keywords
        tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
        if not any(map(internals.is_traced, tensors.values())):
            return launcher.launch_through_triton(grid, **arguments)
        outputs = {name: t for name, t in tensors.items() if any(t is new for new in allocated)}
        inputs = {name: t for name, t in tensors.items() if name not in outputs}
        fixed = {name: value for name, value in arguments.items() if value is None or type(value) is float}
        integers = {name: value for name, value in arguments.items() if name not in tensors | fixed}
        TRACED.append((launcher, [*inputs, *outputs, *integers], fixed))
        written = launch_op(
            len(TRACED) - 1, [*inputs.values(), *outputs.values()], len(inputs), [*grid, *integers.values()]
        )
        for output, value in zip(outputs.values(), written, strict=True):
            output.copy_(value)

    with (
        each_launch_through(launch),
        mock.patch.object(kernel_op, "empty_on", noting_empty_on),
        torch.compiler.config.patch(force_disable_caches=True),  # an index means nothing to another process
    ):
        yield


@contextlib.contextmanager
def float32_precision(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
