"""How the row kernels are tiled: short rules on the width, the work and the device, never on the rows."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from triton import next_power_of_2

from ..runtime.device import Device
from ..runtime.launcher import ceil_div, clamp


class Work(NamedTuple):
    """What a kernel does for each element."""

    arrays: int  # float32 values that it holds at once
    masks: int = 0
    indirect: bool = False  # whether its loads wait for an index


class Traffic(NamedTuple):
    """What a kernel loads for each element."""

    loaded_bytes: int
    parameter_bytes: int  # that it loads as well, if it does not keep them
    float32: bool  # whether any of those is


class Tiling(NamedTuple):
    rows: int
    block: int
    warps: int
    stages: int = 1  # backward only, like the rest
    programs: int = 1  # that stay resident, for each chunk of a row
    reload: bool = False  # whether to load the parameters at every step, which spares their registers


def traffic_of(streamed: Sequence[Tensor], parameters: Sequence[Tensor | None] = ()) -> Traffic:
    """A streamed tensor has one value, or several, for each element of the first."""
    width, present = int(streamed[0].shape[-1]), [tensor for tensor in parameters if tensor is not None]
    return Traffic(
        loaded_bytes=sum(tensor.element_size() * (int(tensor.shape[-1]) // width) for tensor in streamed),
        parameter_bytes=sum(tensor.element_size() for tensor in present),
        float32=any(tensor.element_size() > 2 for tensor in (*streamed, *present)),
    )


def _warps(tile: int, columns_a_thread: int, most: int) -> int:
    """With fewer warps, more of a padded row's overhang falls on whole vectors, which cost nothing."""
    return clamp(tile // 32 // columns_a_thread, 1, most)


def forward(width: int, work: Work, traffic: Traffic, device: Device) -> Tiling:
    block = max(next_power_of_2(width), 8)
    if work.arrays > 1 and not traffic.float32 and width >= 8192 and width > 2048 * traffic.loaded_bytes:
        return Tiling(
            rows=1, block=4096, warps=8
        )  # much arithmetic: one program should compute while another loads
    if block > (widest := 32768 if work.arrays == 1 and traffic.loaded_bytes <= 4 else 16384):
        return Tiling(rows=1, block=widest if traffic.loaded_bytes <= 8 else 8192, warps=device.max_warps)
    if width == block <= 256 and work.arrays == 1:
        return Tiling(rows=2048 // block, block=block, warps=8)
    tile, columns_a_thread = (
        max(block, 1024 if traffic.loaded_bytes == 2 else 512),
        32 if block > 8192 else 16,
    )
    if width < block and block * work.arrays >= 2048:
        columns_a_thread = 64 if block in (8192, 16384) else 32
    return Tiling(rows=tile // block, block=block, warps=_warps(tile, columns_a_thread, device.max_warps))


def backward(width: int, work: Work, traffic: Traffic, device: Device) -> Tiling:
    block = max(next_power_of_2(width), 8)
    if width > 8192 and width * (2 * work.arrays + work.masks + traffic.loaded_bytes) > 288 * 1024:
        block = 4096  # reading it twice costs less than spilling it
    choose = _sharing_an_sm if block <= 4096 else _filling_an_sm
    tiling = choose(min(width, block), block, work, traffic)
    stage_bytes = tiling.rows * block * (traffic.loaded_bytes + tiling.reload * traffic.parameter_bytes)
    changes_layout = traffic.float32 or width % 8 > 0  # its loads are not vectors of eight, like its masks
    room = device.shared_bytes - 2048 - 4 * block * changes_layout
    return tiling._replace(
        stages=clamp(1 + room // stage_bytes, 1, tiling.stages),
        programs=max(device.sms * tiling.programs // ceil_div(width, block), 1),
    )


def _much_padding(width: int, block: int) -> bool:
    return 4 * width <= 3 * block


def _much_arithmetic(work: Work, traffic: Traffic) -> bool:
    return 4 * work.arrays > 5 * traffic.loaded_bytes


def _sharing_an_sm(width: int, block: int, work: Work, traffic: Traffic) -> Tiling:
    """As many programs as load about 18 KB in a step. Both more and less measure slower."""
    tile, light = max(block, 1024), traffic.loaded_bytes <= 4 or work.indirect
    few_warps = light and (block <= 1024 or _much_padding(width, block))
    warps = _warps(tile, (16 if block > 1024 else 8) * (2 if few_warps else 1), 8)
    loaded = tile // block * width * traffic.loaded_bytes
    busy, slow_steps = _much_arithmetic(work, traffic), work.indirect or (work.masks > 2 and width < block)
    programs = clamp(round((27 if slow_steps else 18) * 1024 / loaded), 1 + busy, 24 // warps)
    deep = programs * loaded < (21 if programs == 1 or busy else 16) * 1024
    return Tiling(rows=tile // block, block=block, warps=warps, stages=4 if deep else 3, programs=programs)


def _filling_an_sm(width: int, block: int, work: Work, traffic: Traffic) -> Tiling:
    """One program has all the registers, and the aim is not to spill them."""
    roomy = block == 8192 and _much_padding(width, block)
    warps = 8 if roomy or (traffic.float32 and traffic.loaded_bytes >= 8) else 16
    stages = 3 if block == 8192 else 2 if traffic.loaded_bytes > 4 or _much_arithmetic(work, traffic) else 1
    if work.arrays >= 7 and warps == 16 and width < block:
        stages = 1  # it spills anyway, and a pipeline's buffers would take the cache that holds the spills
    reload = work.arrays + work.masks > (6 if roomy else 8 if width == 8192 else 0)
    return Tiling(rows=1, block=block, warps=warps, stages=stages, reload=reload)
