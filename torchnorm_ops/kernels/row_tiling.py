"""How the row kernels are tiled: short rules on the width, the work and the device, never on the rows."""

import functools
from typing import NamedTuple

from triton import next_power_of_2

from .device import Device


class Work(NamedTuple):
    """What a kernel does for each element."""

    arrays: int  # float32 values that it holds at once
    loaded_bytes: int
    parameter_bytes: int  # that it loads as well, if it does not keep them
    float32: bool  # whether any of those is
    masks: int
    indirect: bool  # whether its loads wait for an index


class Tiling(NamedTuple):
    lines: int
    block: int
    warps: int
    stages: int = 1  # backward only, like the rest
    programs: int = 1  # that stay resident, for each chunk of a line
    reload: bool = False  # whether to load the parameters at every step, which spares their registers


def _clamp(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)


def _warps(tile: int, lanes_a_thread: int, most: int) -> int:
    """With fewer warps, more of a padded line's overhang falls on whole vectors, which cost nothing."""
    return _clamp(tile // 32 // lanes_a_thread, 1, most)


@functools.cache
def forward(width: int, work: Work, device: Device) -> Tiling:
    block = max(next_power_of_2(width), 8)
    if work.arrays > 1 and not work.float32 and width >= 8192 and width > 2048 * work.loaded_bytes:
        return Tiling(1, 4096, 8)  # much arithmetic: one program should compute while another loads
    if block > (widest := 32768 if work.arrays == 1 and work.loaded_bytes <= 4 else 16384):
        return Tiling(1, widest if work.loaded_bytes <= 8 else 8192, device.max_warps)
    if width == block <= 256 and work.arrays == 1:
        return Tiling(2048 // block, block, 8)
    tile, lanes_a_thread = max(block, 1024 if work.loaded_bytes == 2 else 512), 32 if block > 8192 else 16
    if width < block and block * work.arrays >= 2048:
        lanes_a_thread = 64 if block in (8192, 16384) else 32
    return Tiling(tile // block, block, _warps(tile, lanes_a_thread, device.max_warps))


@functools.cache
def backward(width: int, work: Work, device: Device) -> Tiling:
    block = max(next_power_of_2(width), 8)
    if width > 8192 and width * (2 * work.arrays + work.masks + work.loaded_bytes) > 288 * 1024:
        block = 4096  # reading it twice costs less than spilling it
    tiling = (_sharing_a_processor if block <= 4096 else _filling_a_processor)(min(width, block), block, work)
    stage_bytes = tiling.lines * block * (work.loaded_bytes + tiling.reload * work.parameter_bytes)
    changes_layout = work.float32 or width % 8 > 0  # its loads are not vectors of eight, like its masks
    room = device.shared_bytes - 2048 - 4 * block * changes_layout
    return tiling._replace(
        stages=_clamp(1 + room // stage_bytes, 1, tiling.stages),
        programs=max(device.processors * tiling.programs // -(-width // block), 1),
    )


def _much_padding(width: int, block: int) -> bool:
    return 4 * width <= 3 * block


def _much_arithmetic(work: Work) -> bool:
    return 4 * work.arrays > 5 * work.loaded_bytes


def _sharing_a_processor(width: int, block: int, work: Work) -> Tiling:
    """As many programs as load about 18 KB in a step. Both more and less measure slower."""
    tile, light = max(block, 1024), work.loaded_bytes <= 4 or work.indirect
    few_warps = light and (block <= 1024 or _much_padding(width, block))
    warps = _warps(tile, (16 if block > 1024 else 8) * (2 if few_warps else 1), 8)
    loaded = tile // block * width * work.loaded_bytes
    busy, slow_steps = _much_arithmetic(work), work.indirect or (work.masks > 2 and width < block)
    programs = _clamp(round((27 if slow_steps else 18) * 1024 / loaded), 1 + busy, 24 // warps)
    deep = programs * loaded < (21 if programs == 1 or busy else 16) * 1024
    return Tiling(tile // block, block, warps, 4 if deep else 3, programs)


def _filling_a_processor(width: int, block: int, work: Work) -> Tiling:
    """One program has all the registers, and the aim is not to spill them."""
    roomy = block == 8192 and _much_padding(width, block)
    warps = 8 if roomy or (work.float32 and work.loaded_bytes >= 8) else 16
    stages = 3 if block == 8192 else 2 if work.loaded_bytes > 4 or _much_arithmetic(work) else 1
    if work.arrays >= 7 and warps == 16 and width < block:
        stages = 1  # it spills anyway, and a pipeline's buffers would take the cache that holds the spills
    reload = work.arrays + work.masks > (6 if roomy else 8 if width == 8192 else 0)
    return Tiling(1, block, warps, stages, reload=reload)
