"""How the attention kernels are tiled: short rules on the head size, the lengths and the device."""

from typing import NamedTuple

from triton import next_power_of_2

from ..runtime.device import Device

LENGTH_CLASSES = ("short", "medium", "long")


class Tiling(NamedTuple):
    block: int
    step: int
    warps: int
    stages: int
    registers: int | None = None  # a cap for each thread


def length_class(mean_length: int) -> str:
    return "short" if mean_length < 192 else "medium" if mean_length < 2048 else "long"


def splits_float32(head_size: int, device: Device) -> bool:
    """Whether float32 products are sums of bfloat16 ones, which takes room for the parts and their sums."""
    has_room = device.hopper or (head_size <= 64 and not device.tensor_memory)
    return device.nvidia and not device.before_ampere and has_room


def _fit(tiling: Tiling, owned: int, row_bytes: int, device: Device) -> Tiling:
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


def forward(head_size: int, item_bytes: int, lengths: str, device: Device) -> Tiling:
    if item_bytes == 4 and splits_float32(head_size, device):
        return Tiling(block=64, step=32, warps=4, stages=1)
    if item_bytes == 4:
        tiling = Tiling(block=32, step=32, warps=4, stages=2)
    elif head_size <= 64 or not device.hopper:
        tiling = Tiling(block=64, step=32, warps=4, stages=4)
    elif lengths == "short":
        tiling = Tiling(block=64, step=16, warps=4, stages=4)
    elif head_size > 128:
        tiling = Tiling(block=128, step=32, warps=8, stages=3)
    elif device.traced:
        tiling = Tiling(block=64, step=32, warps=4, stages=3)
    else:
        # This larger tile wins only if two fit an SM, and Inductor on torch 2.11 drops the cap.
        tiling = Tiling(block=128, step=32, warps=8, stages=3, registers=128)
    return _fit(tiling, 1, max(next_power_of_2(head_size), 16) * item_bytes, device)


def backward(head_size: int, item_bytes: int, lengths: str, device: Device) -> Tiling:
    if item_bytes == 4 and splits_float32(head_size, device):
        if head_size > 128:
            return Tiling(block=64, step=16, warps=4, stages=1)
        if head_size > 64:
            return Tiling(block=128, step=32, warps=8, stages=1)
        return Tiling(block=64, step=32, warps=4, stages=1)
    if item_bytes == 4:
        tiling = Tiling(block=32, step=16, warps=4, stages=2)
    elif device.hopper and head_size > 128:
        tiling = Tiling(block=128, step=32, warps=8, stages=3)
    elif device.hopper and head_size > 64 and lengths == "long":
        tiling = Tiling(block=128, step=64, warps=8, stages=3)
    else:
        tiling = Tiling(block=64, step=32, warps=4, stages=4)
    return _fit(tiling, 2, max(next_power_of_2(head_size), 16) * item_bytes, device)
