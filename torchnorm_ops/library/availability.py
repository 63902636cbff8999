"""Whether Triton can run the kernels here. Triton is imported only for a GPU, or to read its own switch."""

import functools
import importlib.util
import os
import warnings

import torch


def _interpreter_is_on() -> bool:
    if "TRITON_INTERPRET" not in os.environ or importlib.util.find_spec("triton") is None:
        return False
    from ..kernels.runtime import triton_internals

    return triton_internals.INTERPRETED


INTERPRET = _interpreter_is_on()


def _decline(reason: str) -> bool:
    warnings.warn(
        f"torchnorm_ops runs its slower PyTorch formulas on the GPU, because {reason}", stacklevel=1
    )
    return False


@functools.cache
def _triton_launches() -> bool:
    try:
        from ..kernels.runtime import triton_internals

        if not triton_internals.INTERPRETED:
            triton_internals.build_launcher()
            return True
    except Exception as error:  # what is missing sets the type: Triton, a compiler, Python.h or libcuda
        return _decline(f"Triton cannot launch kernels: {error}")
    return _decline("Triton's interpreter was switched on after torchnorm_ops was imported")


@functools.cache
def gpu_runs_kernels(gpu: int) -> bool:
    """Warns once if it does not."""
    properties = torch.cuda.get_device_properties(gpu)
    if torch.version.hip is None and properties.major < 7:
        return _decline(f"the {properties.name} is too old for Triton, which needs compute capability 7.0")
    return _triton_launches()
