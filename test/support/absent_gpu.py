"""A GPU that is not there. Kernels compile for it, and its driver only notes what it is asked to launch.

This needs a process of its own, without TRITON_INTERPRET.
"""

from types import SimpleNamespace
from typing import NamedTuple

import table
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

from torchnorm_ops import internals
from torchnorm_ops.library import kernel_op


class GPU(NamedTuple):
    target: GPUTarget
    sms: int
    shared_bytes: int


GPUS = {
    "sm_70": GPU(GPUTarget("cuda", 70, 32), sms=80, shared_bytes=98304),
    "sm_75": GPU(GPUTarget("cuda", 75, 32), sms=40, shared_bytes=65536),
    "sm_80": GPU(GPUTarget("cuda", 80, 32), sms=108, shared_bytes=166912),
    "sm_86": GPU(GPUTarget("cuda", 86, 32), sms=84, shared_bytes=101376),
    "sm_89": GPU(GPUTarget("cuda", 89, 32), sms=128, shared_bytes=101376),
    "sm_90": GPU(GPUTarget("cuda", 90, 32), sms=132, shared_bytes=232448),
    "sm_100": GPU(GPUTarget("cuda", 100, 32), sms=148, shared_bytes=232448),
    "sm_120": GPU(GPUTarget("cuda", 120, 32), sms=170, shared_bytes=101376),
    "gfx942": GPU(GPUTarget("hip", "gfx942", 64), sms=304, shared_bytes=65536),
}
STARTED = []  # the arguments of each call to Triton's C launcher


def install(name):
    """Send CPU tensors to the kernels from now on."""
    target, sms, shared_bytes = GPUS[name]
    is_nvidia = target.backend == "cuda"

    def launch(*arguments):
        STARTED.append(arguments)

    utils = SimpleNamespace(
        launch=launch,
        load_binary=lambda name, binary, *_: (name, hash(binary), 0, 0, 1024),
        build_signature_metadata=tuple,
        fill_tma_descriptor=lambda *fields: fields,  # Triton 3.6
        fill_tma_descriptor_tiled=lambda *fields: fields,
        unload_module=lambda _: None,
        get_device_properties=lambda _: {"max_shared_mem": shared_bytes},
    )
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: list(GPUS).index(name),  # Triton keeps a target for each index
        get_current_stream=lambda _: 0,
        launcher_cls=nvidia.CudaLauncher if is_nvidia else lambda *_: launch,
        utils=utils,
    )
    triton.runtime.driver.set_active(driver)
    nvidia.compile_module_from_src, nvidia.library_dirs = lambda **_: utils, list
    nvidia.PyKernelArg = dict

    torch.version.hip = None if is_nvidia else "7"
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(
        multi_processor_count=sms,
        shared_memory_per_block_optin=shared_bytes,
        warp_size=target.warp_size,
        major=target.arch // 10 if is_nvidia else 9,
        minor=target.arch % 10 if is_nvidia else 4,
    )
    internals.current_cuda_stream = driver.get_current_stream
    kernel_op.device_runs_kernels = lambda _: True
    for op in table.KERNEL_OPS:
        op.prepared.clear()
