"""How the spatial kernels are tiled. Nothing is autotuned, and any tiling gives a right result."""

import math
from typing import NamedTuple

from triton import next_power_of_2

from ..rows.tiling.rules import Tiling
from ..runtime.device import Device
from ..runtime.launcher import clamp


class GroupTiling(NamedTuple):
    block: int  # channels
    step: int  # positions
    warps: int
    stages: int
    programs: int  # on each SM, if the image has that many tiles


class Passes(NamedTuple):
    sums: GroupTiling
    results: GroupTiling


def longest_step(positions: int) -> int:
    """All that group norm's tiling may know of an image's size, so that new sizes soon compile nothing."""
    return 64 if positions <= 128 else 256 if positions <= 2048 else 1024


def group_norm(channels: int, longest_step: int | None, itemsize: int, backward: bool) -> Passes:
    """`longest_step` is None if the channels are last."""
    elements = 4096 // itemsize
    if longest_step is None:
        whole_lines = math.gcd(channels, 256)
        block = whole_lines if whole_lines >= 32 else clamp(next_power_of_2(channels), 2, 64)
    else:
        block = elements // longest_step
    tile = GroupTiling(block, elements // block, warps=4, stages=3, programs=4)
    return Passes(tile, tile)


def channel_norm(channels: int, itemsize: int, backward: bool, device: Device) -> Tiling:
    """A tile's rows are positions, of which at least a memory sector's worth are adjacent."""
    block = clamp(next_power_of_2(channels), 2, 1024)
    rows = max(8192 // block, 32) * 2 // itemsize if block < 512 else 32 // itemsize
    warps = min(max(rows * block // 1024, 4), 16, device.max_warps)
    return Tiling(
        rows,
        block,
        warps,
        stages=3 if block < 1024 else 1,
        programs=max(16 // warps, 1),
        reload=block >= 32 * warps,
    )
