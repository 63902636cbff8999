"""What tilings and launches need to know of where a kernel runs."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import internals
from .triton_internals import INTERPRETED


class Device(NamedTuple):
    sms: int
    shared_bytes: int  # that one program may have
    max_warps: int
    nvidia: bool
    hopper: bool
    before_ampere: bool = False
    before_ada: bool = False  # whether Triton refuses float8_e4m3fn
    rounds_to_float8: bool = False  # whether Triton does so in one step. On Ada it goes through float16.
    tensor_memory: bool = False  # whether products keep their sums there, as on data-center Blackwell
    gpu: int | None = None  # its CUDA index
    traced: bool = False  # whether launches are only recorded, for the compiler


def device_of(tensor: Tensor) -> Device:
    if INTERPRETED:
        return Device(sms=1, shared_bytes=227 * 1024, max_warps=32, nvidia=False, hopper=True)
    properties, nvidia = torch.cuda.get_device_properties(tensor.device), torch.version.hip is None
    return Device(
        sms=properties.multi_processor_count,
        shared_bytes=getattr(properties, "shared_memory_per_block_optin", 64 * 1024),
        max_warps=1024 // properties.warp_size,
        nvidia=nvidia,
        hopper=nvidia and properties.major == 9,
        before_ampere=nvidia and properties.major < 8,
        before_ada=nvidia and (properties.major, properties.minor) < (8, 9),
        rounds_to_float8=nvidia and properties.major >= 9,
        tensor_memory=nvidia and properties.major in (10, 11),
        gpu=tensor.device.index,
        traced=internals.is_traced(tensor),
    )
