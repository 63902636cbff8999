"""Launching a kernel by the names of its parameters: traced for the compiler, or with little host time."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from ... import backends, internals
from . import triton_internals
from .device import Device
from .direct_launch import direct_launch, why_not_direct

Grid = tuple[int, int]


class BuildError(Exception):
    """A kernel that has a slower substitute could not be imported or compiled."""


@contextlib.contextmanager
def building() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the compiler's stages raise all kinds
        raise BuildError from error


class Launcher:
    """A kernel, its options, and the arguments that never change.

    `launch(grid, ...)` takes the others, by keyword or in the order of `positional`. Every launch gives the
    same ones, each as a tensor of the same dtype, a descriptor of the same tiles, a number or None.
    """

    def __init__(
        self,
        kernel: Any,
        device: Device,
        *,
        constants: dict[str, Any],
        positional: Sequence[str] = (),
        warps: int,
        stages: int = 1,
        registers: int | None = None,
        starts_early: bool = False,
        asserts: bool = False,
    ) -> None:
        """`registers` is a cap for each thread. `starts_early` lets it overlap the kernel ahead of it.

        `asserts` says that it has the assertions of `assertions.py`.
        """
        if asserts:
            constants = dict(constants, armed=internals.nonzero_unless_rehearsed() if device.traced else None)
        self.kernel, self.device, self.constants, self.positional = kernel, device, constants, positional
        nvidia_only = {"maxnreg": registers, "launch_pdl": starts_early}
        # Triton 3.9 warns that it will stop fusing multiplications with additions unless it is asked to.
        self.options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
        self.options |= {name: value for name, value in nvidia_only.items() if value and device.nvidia}
        if asserts and not device.traced:  # Inductor sets these itself
            self.options |= {"debug": True, "sanitize_overflow": False}
        self.launch: Callable[..., None] = self.launch_through_triton

    def check_filled(self, keywords: Collection[str] = ()) -> None:
        """That a launch with these keywords gives each of the kernel's parameters a value, and no others."""
        name, parameters = (
            triton_internals.name_of(self.kernel),
            set(triton_internals.parameter_names(self.kernel)),
        )
        filled = {*self.constants, *self.positional, *keywords}
        if unfilled := parameters - filled:
            raise TypeError(f"nothing fills the parameters {sorted(unfilled)} of {name}")
        if unknown := filled - parameters:
            raise TypeError(f"{name} has no parameters {sorted(unknown)}, which its launch fills")
        if floats := [key for key, value in self.constants.items() if type(value) is float]:
            raise TypeError(f"{name} must get {floats} at each launch, since a call's key leaves out floats")

    def compile(self, **arguments: Any) -> None:
        """Ahead of the first launch with arguments like these."""
        if not triton_internals.INTERPRETED:
            self.kernel.warmup(grid=(1,), **arguments, **self.constants, **self.options)

    def launch_through_triton(self, grid: Grid, *values: Any, **keywords: Any) -> None:
        """Also makes `launch` direct for arguments like these."""
        arguments = dict(zip(self.positional, values, strict=False)) | keywords
        self.check_filled(arguments)
        if self.device.traced:
            torch.library.wrap_triton(self.kernel)[grid](**arguments, **self.constants, **self.options)
            return
        if 0 in grid:
            return
        compiled = self.kernel[grid](**arguments, **self.constants, **self.options)
        if backends.serves(
            "direct_launch", triton_internals.name_of(self.kernel), why_not_direct(self.device)
        ):
            self.launch = direct_launch(
                self.kernel,
                compiled,
                arguments,
                constants=self.constants,
                gpu=self.device.gpu,
                otherwise=self.launch_through_triton,
            )


def check_written(kernel: str, needs: Any, written: Collection[str]) -> None:
    """That a backward writes each result that a call needs. Any other would hold whatever the memory did."""
    if unwritten := [name for name in needs._fields if getattr(needs, name) and name not in written]:
        raise TypeError(f"{kernel} does not write the results {unwritten}")


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def at_least(value: Any, least: Any) -> int:
    """`torch.sym_max`, in a tenth of its time for plain integers."""
    if type(value) is int and type(least) is int:
        return least if value < least else value
    return torch.sym_max(value, least)


def clamp(value: Any, least: int, most: int) -> int:
    """`least` wins over `most`. A symbolic value stays symbolic."""
    if type(value) is int and type(most) is int:
        value = most if value > most else value
        return least if value < least else value
    return torch.sym_max(torch.sym_min(value, most), least)
