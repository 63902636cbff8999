"""How the spatial kernels are tiled. Nothing is autotuned, and any tiling gives a right result."""

import math
from typing import NamedTuple

from triton import next_power_of_2

from ..rows.tiling.rules import Tiling
from ..runtime.device import Device
from ..runtime.launcher import clamp

# On each SM, if the image has that many tiles. Every program of the first pass adds partial sums.
PROGRAMS_FOR_SUMS, PROGRAMS_FOR_RESULTS = 4, 16
GROUP_WARPS, GROUP_STAGES = 4, 3
_GROUP_TILE_BYTES = 4096


class GroupTile(NamedTuple):
    block: int  # channels
    step: int  # positions


def step_in_planes(positions: int) -> int:
    """All that group norm's tiling may know of an image's size, so that new sizes soon compile nothing."""
    return 64 if positions <= 128 else 256 if positions <= 2048 else 1024


def group_norm(channels: int, step: int | None, itemsize: int) -> GroupTile:
    """`step` is None if the channels are last. Then a block that divides them leaves no lane idle.

    A block wider than 64 gives each program more sums to finish, which can double a small image's time.
    """
    elements, divisor = _GROUP_TILE_BYTES // itemsize, math.gcd(channels, 64)
    if step is not None:
        return GroupTile(elements // step, step)
    block = divisor if divisor >= 32 else clamp(next_power_of_2(channels), 2, 64)
    return GroupTile(block, elements // block)


def channel_norm(
    channels: int, itemsize: int, center: bool, backward: bool, device: Device, *, in_vectors: bool
) -> Tiling:
    """A tile's rows are positions. The more bytes of them are adjacent, the faster memory serves them.

    A thread has room for 128 values only if it loads them `in_vectors`.
    """
    block = clamp(next_power_of_2(channels), 2, 1024)
    if in_vectors and not backward and block in (256, 512):
        return Tiling(2**15 // itemsize // block, block, warps=4)
    if in_vectors and backward and 256 < channels <= 384 and itemsize == 2 and not center:
        return Tiling(64, block, warps=8, reload=True)  # it just fits, with no pipeline
    tile_bytes = 2**15 if block >= (256 if backward else 512) else 2**14
    rows = min(tile_bytes // itemsize // block, 256)
    if not backward:
        return Tiling(rows, block, warps=max(rows * block // 2048, 2))
    warps = 16 if block in (256, 1024) else 8
    buffers = (device.shared_bytes - 2**14) // (2 * tile_bytes)  # each holds a tile of x and one of dy
    stages = 1 + min(buffers, 3 if tile_bytes == 2**14 else 2)
    # Triton gives parameters that fill the threads a layout of their own, unless the loop loads them.
    return Tiling(rows, block, warps, stages, reload=block >= 32 * warps)
