"""Launching a kernel: traced for the compiler, or with as little host time as possible."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import internals
from .interpreter import INTERPRETED


class Launch(NamedTuple):
    """A kernel takes its tensors, integers, floats and constants in that order."""

    kernel: Any
    like: Tensor  # on the device to run on
    grid: tuple[int, int]
    tensors: Sequence[Tensor | None]
    integers: Sequence[int | None]
    floats: Sequence[float | None]
    constants: tuple[Any, ...]
    warps: int
    stages: int = 1
    # A traced launch can have neither of these.
    registers: int | None = None  # a cap for each thread
    overlaps: bool = False  # whether it may start before the kernel ahead of it ends

    @property
    def arguments(self) -> tuple[Any, ...]:
        return *self.tensors, *self.integers, *self.floats, *self.constants

    @property
    def options(self) -> dict[str, int]:
        nvidia_only = {"maxnreg": self.registers, "launch_pdl": self.overlaps}
        given = {name: value for name, value in nvidia_only.items() if value}
        return {"num_warps": self.warps, "num_stages": self.stages, **given}


Relaunch = Callable[[Sequence[Any]], Any]  # takes the tensors' addresses or, interpreted, the tensors


class Log(NamedTuple):
    scratch: list[Tensor]
    launches: list[tuple[Relaunch, Sequence[Tensor | None]]]


_log: ContextVar[Log | None] = ContextVar("log", default=None)
_compiled: dict[tuple[Any, ...], Any] = {}


@contextlib.contextmanager
def logged() -> Iterator[Log]:
    """What this thread allocates with `scratch`, and launches, in the block."""
    token = _log.set(log := Log([], []))
    try:
        yield log
    finally:
        _log.reset(token)


def scratch(like: Tensor, *shape: int) -> Tensor:
    """Float32 memory that passes from one kernel of a call to the next."""
    tensor = like.new_empty(shape, dtype=torch.float32)
    if log := _log.get():
        log.scratch.append(tensor)
    return tensor


def run(launch: Launch) -> None:
    kernel, like, grid = launch[:3]
    if type(like) is not Tensor and internals.is_traced(like):
        named = dict(zip(kernel.arg_names, launch.arguments, strict=True))
        torch.library.wrap_triton(kernel)[grid](**named, **launch.options)
        return
    if grid[0] == 0:
        return
    if not INTERPRETED and like.get_device() != internals.current_cuda_device():
        with torch.cuda.device(like.device):
            return run(launch)
    again = _interpret(launch) if INTERPRETED else _run_on_gpu(launch)
    if log := _log.get():
        log.launches.append((again, launch.tensors))


def _interpret(launch: Launch) -> Relaunch:
    start, scalars = launch.kernel[launch.grid], launch.arguments[len(launch.tensors) :]
    start(*launch.arguments)
    return lambda tensors: start(*tensors, *scalars)


def _run_on_gpu(launch: Launch) -> Relaunch:
    kernel, like, grid, tensors, integers, floats, constants, *options = launch
    # Triton's own lookup takes longer than a small kernel runs. This key has all that it specializes on.
    device, addresses = like.get_device(), [None if t is None else t.data_ptr() for t in tensors]
    key = (
        kernel.fn, device, constants, *options,
        *[None if t is None else t.dtype for t in tensors],
        *[not address or address % 16 == 0 for address in addresses],
        *[value is None for value in floats],
        *[i if i is None or i == 1 else (i % 16 == 0, -(2**31) <= i < 2**31) for i in integers],
    )  # fmt: skip
    known = key in _compiled
    if not known:
        _compiled[key] = kernel[grid](*launch.arguments, **launch.options)
    compiled, scalars = _compiled[key], (*integers, *floats, *constants)
    start, handles = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)

    def again(addresses: Sequence[int | None]) -> None:
        start(*grid, 1, internals.current_cuda_stream(device), *handles, *addresses, *scalars)

    if known:
        again(addresses)
    return again


def as_rows(tensor: Tensor | None) -> tuple[Tensor | None, int | None]:
    """A tensor whose rows are dense and evenly spaced, copied if need be, and the gap between them.

    Kernels take the gap in place of the stride. Triton only learns whether an integer divides by 16,
    so a stride of 3,000 would hide the alignment that a gap of 0 and a constant width reveal.
    """
    if tensor is None:
        return None, None
    if tensor.is_contiguous():
        return tensor, 0
    rows = tensor.reshape(-1, tensor.shape[-1])
    if rows.stride(1) != 1:
        return rows.contiguous(), 0
    return rows, rows.stride(0) - rows.shape[1]


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size
