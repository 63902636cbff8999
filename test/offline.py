"""Compiling the kernels for a GPU that is not there. Needs a process without TRITON_INTERPRET."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from torchnorm_ops.kernels import launcher, settings
from torchnorm_ops.library import kernel_op

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), settings.Device(108, 166912, 32, nvidia=True, hopper=False)),
    "sm_86": (GPUTarget("cuda", 86, 32), settings.Device(84, 101376, 32, nvidia=True, hopper=False)),
    "sm_90": (GPUTarget("cuda", 90, 32), settings.Device(132, 232448, 32, nvidia=True, hopper=True)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), settings.Device(304, 65536, 16, nvidia=False, hopper=False)),
}


@contextlib.contextmanager
def recorded_launches(name):
    """Send CPU tensors to the kernels as if they were on that GPU, and list the launches instead."""
    target, device = TARGETS[name]
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: name, get_current_stream=lambda _: 0
        )
    )
    launches = []
    with (
        mock.patch.object(launcher, "run", launches.append),
        mock.patch.object(settings, "describe", lambda _: device),
        mock.patch.object(kernel_op, "uses_kernels", lambda _: True),
    ):
        yield launches


def compile_launch(launch):
    options = {"num_warps": launch.warps, "num_stages": launch.stages}
    return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **options)


def written_according_to_inductor(launch):
    from torch._higher_order_ops import triton_kernel_wrap as wrap

    named = dict(zip(launch.kernel.arg_names, launch.arguments, strict=True))
    if hasattr(wrap, "identify_mutated_tensors"):
        return set(wrap.identify_mutated_tensors(launch.kernel, named, {}))
    return {access.name for access in wrap.identify_accessed_tensors(launch.kernel, named, {}).read_writes.writes}
