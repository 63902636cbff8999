"""Launching a kernel by the names of its parameters: traced for the compiler, or with little host time."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import fields, internals
from . import triton_internals
from .device import Device

Grid = tuple[int, int]

_address_of = Tensor.data_ptr


class Launcher:
    """A kernel, its options, and the arguments that never change.

    Every launch gives the others: the same names in the same order, and for each a tensor of the same dtype,
    an integer or None.
    """

    def __init__(
        self,
        kernel: Any,
        device: Device,
        *,
        constants: dict[str, Any],
        warps: int,
        stages: int = 1,
        registers: int | None = None,
        starts_early: bool = False,
    ) -> None:
        """`registers` is a cap for each thread. `starts_early` lets it overlap the kernel ahead of it."""
        self.kernel, self.device, self.constants = kernel, device, constants
        nvidia_only = {"maxnreg": registers, "launch_pdl": starts_early}
        self.options = {"num_warps": warps, "num_stages": stages}
        self.options |= {name: value for name, value in nvidia_only.items() if value}
        self._direct: DirectLaunch | None = None

    def launch(self, grid: Grid, names: Sequence[str], values: tuple[Any, ...]) -> None:
        """The parameters of those names take those values. Only Triton's own launch looks at the names."""
        if self._direct is not None and self._direct.launch_if_usual(grid, values):
            return
        arguments = dict(zip(names, values, strict=True)) | self.constants
        if self.device.traced:
            torch.library.wrap_triton(self.kernel)[grid](**arguments, **self.options)
        elif 0 not in grid:
            compiled = self.kernel[grid](**arguments, **self.options)
            # For AMD, Triton also looks at the size of a tensor's storage.
            if self._direct is None and self.device.nvidia:
                direct = DirectLaunch(self, compiled, names, values)
                self._direct = None if direct.addresses_if_usual(values) is None else direct

    def launch_named(self, grid: Grid, **arguments: Any) -> None:
        self.launch(grid, tuple(arguments), tuple(arguments.values()))


class DirectLaunch:
    """Starts one compiled kernel without Triton's lookup, which takes longer than a small kernel runs.

    It serves the usual arguments, for all of which Triton compiles the same kernel: integers that fit 32
    bits, and addresses and specialized integers that divide by 16.
    """

    def __init__(
        self, launcher: Launcher, compiled: Any, names: Sequence[str], values: tuple[Any, ...]
    ) -> None:
        unspecialized = triton_internals.unspecialized_names(launcher.kernel)
        tensors = [i for i, value in enumerate(values) if isinstance(value, Tensor)]
        integers = [i for i, value in enumerate(values) if isinstance(value, int)]
        self._tensors_in, self._integers_in = fields.positions(tensors), fields.positions(integers)
        self._specialized_in = fields.positions([i for i in integers if names[i] not in unspecialized])

        # A tensor's name comes first among the addresses, so that is what `index` finds.
        given = [*(names[i] for i in tensors), *names, *launcher.constants]
        parameters = triton_internals.parameter_names(launcher.kernel)
        self._in_order = fields.positions([given.index(name) for name in parameters])
        self._constants, self._gpu = tuple(launcher.constants.values()), launcher.device.gpu
        self._start, self._handles = triton_internals.entry_point(compiled)

    def addresses_if_usual(self, values: tuple[Any, ...]) -> tuple[int, ...] | None:
        for integer in self._integers_in(values):
            if not -(2**31) <= integer < 2**31:
                return None
        addresses = tuple(map(_address_of, self._tensors_in(values)))
        aligned = math.gcd(16, *addresses, *self._specialized_in(values)) == 16
        return addresses if aligned and not triton_internals.is_instrumented() else None

    def launch_if_usual(self, grid: Grid, values: tuple[Any, ...]) -> bool:
        addresses = self.addresses_if_usual(values)
        if addresses is None:
            return False
        stream, arguments = internals.current_cuda_stream(self._gpu), addresses + values + self._constants
        self._start(*grid, 1, stream, *self._handles, *self._in_order(arguments))
        return True


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def clamp(value: Any, least: int, most: int) -> int:
    """`least` wins over `most`. A symbolic value stays symbolic."""
    if type(value) is int:
        value = most if value > most else value
        return least if value < least else value
    return torch.sym_max(torch.sym_min(value, most), least)
