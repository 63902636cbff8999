"""Watching the kernels that a call launches."""

import contextlib
import functools
from typing import Any, NamedTuple
from unittest import mock

from torchnorm_ops.kernels.runtime.launcher import Launcher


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
