"""Watching the kernels that a call launches."""

import contextlib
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
def recorded_launches(start=True):
    """Lists the launches in the block. Unless `start`, they are not made."""
    launches, launch = [], Launcher.launch

    def record(launcher, grid, names, values):
        arguments = dict(zip(names, values, strict=True)) | launcher.constants
        launches.append(Launch(launcher.kernel, grid, arguments, launcher.options))
        if start:
            launch(launcher, grid, names, values)

    with mock.patch.object(Launcher, "launch", record):
        yield launches
