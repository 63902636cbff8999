"""Launch settings: short rules on widths, dtypes and the device. docs/architecture.md gives the reasons."""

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
        return Device(processors=1, shared_bytes=227 * 1024, max_warps=32, nvidia=False, hopper=True)
    gpu = torch.cuda.get_device_properties(device)
    shared_bytes = getattr(gpu, "shared_memory_per_block_optin", 64 * 1024)
    nvidia = torch.version.hip is None
    hopper = nvidia and gpu.major == 9
    return Device(gpu.multi_processor_count, shared_bytes, 1024 // gpu.warp_size, nvidia, hopper)


def _clamp(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)


class RowTiling(NamedTuple):
    lines: int
    block: int
    warps: int
    stages: int = 1
    programs: int = 0  # that stay resident in backward, for each chunk of a line
    reload: bool = False  # whether backward loads the parameters at every step, to spare their registers


def _warps(tile: int, lanes_a_thread: int, most: int) -> int:
    return _clamp(tile // 32 // lanes_a_thread, 1, most)


@functools.cache
def row_forward(width: int, arrays: int, device: Device) -> RowTiling:
    """`arrays` is how many float32 values the kernel holds at once for each element."""
    block = max(next_power_of_2(width), 8)
    if width * arrays > 32768:
        return RowTiling(1, 8192, 16)
    if width == block <= 256 and arrays == 1:
        return RowTiling(2048 // block, block, 8)
    tile = max(block, 512)
    # With fewer warps, more of a padded line's overhang falls on whole vectors, which cost nothing.
    few_warps = block > 8192 or (block > width and block * arrays >= 2048)
    return RowTiling(tile // block, block, _warps(tile, 32 if few_warps else 16, device.max_warps))


_LOADED_BYTES = 18 * 1024  # by a processor's programs in one step; both more and less measure slower


@functools.cache
def row_backward(width: int, arrays: int, element_bytes: int, indirect: bool, device: Device) -> RowTiling:
    """`element_bytes` is what the kernel loads for one element. `indirect` loads wait for an index."""
    block = max(next_power_of_2(width), 8)
    if width > (16384 if arrays <= 4 else 12288 if arrays <= 7 else 8192):
        block = 4096
    tile, padded = max(block, 1024), 4 * width <= 3 * block
    arithmetic_bound = 2 * arrays > 3 * element_bytes
    few_warps = padded and (block > 1024 or arithmetic_bound)
    lanes_a_thread = 32 if few_warps else 16 if block > 1024 or indirect else 8
    warps = _warps(tile, lanes_a_thread, 16 if element_bytes <= 8 or block > 8192 else 8)

    loaded = tile // block * min(width, block) * element_bytes
    resident = _clamp(round(_LOADED_BYTES / loaded), 1, 24 // warps)
    stages = 4 if indirect or resident * loaded < (19 if resident == 1 else 16) * 1024 else 3
    spills = block > 8192 or (padded and block >= 4096 and arrays >= 8)
    if spills or (stages - 1) * tile * element_bytes > device.shared_bytes - 4 * block - 1024:
        stages = 1
    programs = device.processors * resident
    if resident == 1 and not arithmetic_bound:
        programs -= programs // 32  # each already loads more than a processor's share
    return RowTiling(tile // block, block, warps, stages, max(programs // -(-width // block), 1))


class AttentionTiling(NamedTuple):
    block: int
    step: int
    warps: int
    stages: int
    registers: int | None = None  # a cap for each thread


def length_class(mean_length: int) -> str:
    return "short" if mean_length < 192 else "medium" if mean_length < 2048 else "long"


def _fit(tiling: AttentionTiling, owned: int, row_bytes: int, device: Device) -> AttentionTiling:
    """Shrink a tiling until shared memory holds its `owned` tiles and its two streams."""
    block, step, stages = tiling.block, tiling.step, tiling.stages
    while (owned * block + 2 * stages * step) * row_bytes > device.shared_bytes:
        if stages > 2:
            stages -= 1
        elif step > 16:
            step //= 2
        elif block > 16:
            block //= 2
        else:
            stages = 1
            break
    return tiling._replace(block=block, step=step, stages=stages)


@functools.cache
def attention_forward(
    head_size: int, item_bytes: int, lengths: str, device: Device, traced: bool
) -> AttentionTiling:
    if item_bytes == 4:
        tiling = AttentionTiling(32, 32, 4, 2)
    elif head_size <= 64 or not device.hopper:
        tiling = AttentionTiling(64, 32, 4, 4)
    elif lengths == "short":
        tiling = AttentionTiling(64, 16, 4, 4)
    elif head_size > 128:
        tiling = AttentionTiling(128, 32, 8, 3)
    else:
        # The larger tile wins only if two fit a processor, and Inductor on torch 2.11 drops the cap.
        tiling = AttentionTiling(64, 32, 4, 3) if traced else AttentionTiling(128, 32, 8, 3, registers=128)
    return _fit(tiling, 1, max(next_power_of_2(head_size), 16) * item_bytes, device)


@functools.cache
def attention_backward(
    head_size: int, item_bytes: int, lengths: str, device: Device
) -> tuple[AttentionTiling, tuple[str, ...]]:
    """Also the launches to make, each named by the inputs whose gradients it serves."""
    if item_bytes == 4:
        tiling = AttentionTiling(32, 16, 4, 2)
    elif device.hopper and head_size > 128:
        tiling = AttentionTiling(128, 32, 8, 3)
    elif device.hopper and head_size > 64 and lengths == "long":
        tiling = AttentionTiling(128, 64, 8, 3)
    else:
        tiling = AttentionTiling(64, 32, 4, 4)
    launches = ("q", "k", "v") if head_size > 128 else ("qkv",)  # registers cannot hold dk and dv of 256
    return _fit(tiling, 2, max(next_power_of_2(head_size), 16) * item_bytes, device), launches
