"""What the tilings need to know of a GPU."""

import functools
from typing import NamedTuple

import torch

from .interpreter import INTERPRETED


class Device(NamedTuple):
    processors: int
    shared_bytes: int  # that one program may have
    max_warps: int
    nvidia: bool
    hopper: bool


@functools.cache
def describe(device: torch.device) -> Device:
    if INTERPRETED:
        return Device(processors=1, shared_bytes=227 * 1024, max_warps=32, nvidia=False, hopper=True)
    gpu = torch.cuda.get_device_properties(device)
    shared_bytes = getattr(gpu, "shared_memory_per_block_optin", 64 * 1024)
    nvidia = torch.version.hip is None
    hopper = nvidia and gpu.major == 9
    return Device(gpu.multi_processor_count, shared_bytes, 1024 // gpu.warp_size, nvidia, hopper)
