"""Launch settings: pure functions of widths, dtypes and the device, never of the number of rows."""

import functools
from typing import NamedTuple

import torch
from triton import next_power_of_2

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
        return Device(processors=2, shared_bytes=227 * 1024, max_warps=32, nvidia=False, hopper=False)
    gpu = torch.cuda.get_device_properties(device)
    shared_bytes = getattr(gpu, "shared_memory_per_block_optin", 64 * 1024)
    nvidia = torch.version.hip is None
    hopper = nvidia and gpu.major == 9
    return Device(gpu.multi_processor_count, shared_bytes, 1024 // gpu.warp_size, nvidia, hopper)


class RowTiling(NamedTuple):
    lines: int
    block: int
    warps: int
    stages: int = 1  # backward only, like `programs`
    programs: int = 0  # that stay resident, for each chunk of a line


@functools.cache
def row_forward(width: int, element_bytes: int, device: Device) -> RowTiling:
    """`element_bytes` is what the kernel loads for one element, over all its inputs."""
    block = max(next_power_of_2(width), 8)
    if block > 32768:
        block = 4096
    elements = max(block, 2048)
    return RowTiling(elements // block, block, min(max(elements // 512, 4), 16))


@functools.cache
def row_backward(width: int, element_bytes: int, device: Device) -> RowTiling:
    block = max(next_power_of_2(width), 8)
    if block > 8192:
        block = 2048
    elements = max(block, 2048)
    warps = min(elements // 512, 16)
    stages = min(3, 1 + (device.shared_bytes - 32768) // (elements * element_bytes))
    programs = device.processors * (16 // warps) // -(-width // block)
    return RowTiling(elements // block, block, warps, stages, max(programs, 1))


class AttentionTiling(NamedTuple):
    block: int
    step: int
    warps: int
    stages: int


LONG_SEQUENCE = 1536


@functools.cache
def attention_forward(head_size: int, item_bytes: int, device: Device) -> AttentionTiling:
    return AttentionTiling(64, 32, 4, 3)


@functools.cache
def attention_backward(head_size: int, item_bytes: int, device: Device, long: bool) -> tuple[AttentionTiling, list[str]]:
    return AttentionTiling(64, 32, 4, 3), ["qkv"]
