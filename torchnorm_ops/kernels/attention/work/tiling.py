"""How the attention kernels are tiled: short rules on the head size, the lengths and the device."""

from typing import NamedTuple

from triton import next_power_of_2

from ...runtime.device import Device
from ...runtime.launcher import Grid, clamp
from ..tile.jagged import padded

SPLIT_CLASSES = ("few queries", "many queries")  # of a sequence, in a forward whose keys may be split
TABLE_ROW_BYTES = 256  # of a head, that the kernel for the tables' gradients takes at once


class Call(NamedTuple):
    head_size: int  # the larger of the two
    item_bytes: int
    has_bias: bool
    has_ranges: bool
    is_paged: bool
    lengths: str  # a `length_class`, or one of SPLIT_CLASSES


class Tiling(NamedTuple):
    block: int
    step: int
    warps: int
    stages: int
    registers: int | None = None  # a cap for each thread
    share: int = 1  # the most heads that a program serves


class Splitting(NamedTuple):
    wave: int  # the slots that give every SM two programs
    waves: int = 2  # the most that the parts take
    wave_keys: int = 5120  # a part with more makes for another wave
    fewest_keys: int = 256  # a tile with no more is never split


def splitting(programs_a_slot: int, device: Device) -> Splitting:
    return Splitting(wave=max(2 * device.sms // programs_a_slot, 1))


def serving_class(mean_queries: int) -> str:
    return "few queries" if mean_queries <= 512 else "many queries"


def is_small_batch(mean_length: int, queries: int, device: Device) -> bool:
    """Whether splitting saves a causal forward's longest tile enough keys to pay for another launch.

    `queries` counts every head's.
    """
    return mean_length * (1 - queries / (256 * device.sms)) >= 1500


def length_class(mean_length: int) -> str:
    return "short" if mean_length < 192 else "medium" if mean_length < 2048 else "long"


def splits_float32(head_size: int, device: Device) -> bool:
    """Whether float32 products are sums of bfloat16 ones, which takes room for the parts and their sums."""
    has_room = device.hopper or (head_size <= 64 and not device.tensor_memory)
    return device.nvidia and not device.before_ampere and has_room


def tile_columns(sizes: tuple[int, int], takes_turns: bool, device: Device) -> list[int]:
    """What the heads of q and of v are padded to. `takes_turns` says that their tiles share an address.

    On Hopper, rows narrower than 64 columns have other layouts in shared memory. Given one address with two
    layouts, ptxas 12.8 can build a product's descriptor from a register that nothing wrote.
    """
    narrowest = min(max(sizes), 64) if takes_turns and device.hopper else 1
    return [padded(max(size, narrowest)) for size in sizes]


def _fit(tiling: Tiling, owned: int, call: Call, device: Device) -> Tiling:
    """Shrink a tiling until shared memory holds its `owned` tiles and its two streams."""
    block, step, stages = tiling.block, tiling.step, tiling.stages
    row_bytes = tiling.share * padded(call.head_size) * call.item_bytes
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
    # Triton gives as many stages to reading a list of tiles, or a page table, as to reading the tiles.
    stages += (call.has_ranges + call.is_paged) * (stages - 1)
    return tiling._replace(block=block, step=step, stages=stages)


def forward(call: Call, device: Device) -> Tiling:
    if call.item_bytes == 4 and splits_float32(call.head_size, device):
        return Tiling(block=64, step=32, warps=4, stages=1)
    if call.item_bytes == 4:
        tiling = Tiling(block=32, step=32, warps=4, stages=2)
    elif call.has_bias and call.head_size <= 32:
        tiling = Tiling(block=64, step=32, warps=4, stages=3, registers=168, share=4)
    elif call.lengths == "few queries" and call.head_size <= 128 and device.hopper:
        step, share = (32, 128 // next_power_of_2(call.head_size)) if call.has_bias else (64, 1)
        tiling = Tiling(block=64, step=step, warps=4, stages=3, share=share)
    elif call.has_bias and call.head_size <= 64:
        tiling = Tiling(block=64, step=16, warps=4, stages=3, registers=128, share=2)
    elif call.has_ranges and call.head_size <= 64:  # uncapped, an SM would hold fewer programs than without
        tiling = Tiling(block=64, step=32, warps=4, stages=3, registers=96)
    elif call.head_size <= 64 or not device.hopper:
        tiling = Tiling(block=64, step=32, warps=4, stages=4)
    elif call.lengths in ("short", "few queries"):
        tiling = Tiling(block=64, step=16, warps=4, stages=4)
    elif call.head_size > 128:
        tiling = Tiling(block=128, step=32, warps=8, stages=3)
    elif device.traced:
        tiling = Tiling(block=64, step=32, warps=4, stages=3)
    else:
        # This larger tile wins only if two fit an SM, and Inductor on torch 2.11 drops the cap.
        tiling = Tiling(block=128, step=32, warps=8, stages=3, registers=128)
    return _fit(tiling, 1, call, device)


def backward(call: Call, device: Device) -> Tiling:
    if call.item_bytes == 4 and splits_float32(call.head_size, device):
        if call.head_size > 128:
            return Tiling(block=64, step=16, warps=4, stages=1)
        if call.head_size > 64:
            return Tiling(block=128, step=32, warps=8, stages=1)
        return Tiling(block=64, step=32, warps=4, stages=1)
    if call.item_bytes == 4:
        tiling = Tiling(block=32, step=16, warps=4, stages=2)
    elif call.has_ranges and not call.has_bias and call.head_size <= 32:
        tiling = Tiling(block=64, step=32, warps=4, stages=3, registers=128)
    elif (call.has_bias or call.has_ranges) and call.head_size <= 64:
        tiling = Tiling(block=64, step=32, warps=4, stages=3, registers=168)
    elif device.hopper and call.head_size > 128:
        tiling = Tiling(block=128, step=32, warps=8, stages=3)
    elif device.hopper and call.head_size > 64 and call.lengths == "long":
        tiling = Tiling(block=128, step=64, warps=8, stages=3)
    else:
        tiling = Tiling(block=64, step=32, warps=4, stages=4)
    return _fit(tiling, 2, call, device)


def table_gradients(call: Call, device: Device) -> Tiling:
    """Its four tiles are square, and all streamed. With more warps, two threads might hold one element."""
    if call.item_bytes == 4 and splits_float32(call.head_size, device):
        return Tiling(block=64, step=64, warps=4, stages=1)
    side = 64 if call.item_bytes == 2 and device.nvidia else 32
    stage_bytes = 4 * side * min(next_power_of_2(call.head_size) * call.item_bytes, TABLE_ROW_BYTES)
    stages = clamp(device.shared_bytes // 2 // stage_bytes, 1, 3)  # for two programs on an SM
    return Tiling(block=side, step=side, warps=side // 16, stages=stages)


def table_gradients_grid(slots: int, device: Device) -> Grid:
    """Two programs for each SM. Twelve take turns with a slot's steps, and share its tiles in L2."""
    return clamp(device.sms // 6, 1, slots), 12
