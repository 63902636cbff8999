"""How the row kernels are tiled: from the width, the work and the device, never from the number of rows.

A tile is a power of two wide, and a thread takes 8 columns of it at a time. The compiler drops the turns
that lie wholly past the row's end. So the number of warps is chosen for the real width, not the padded one.
"""

from typing import NamedTuple

from triton import next_power_of_2

from ...runtime.device import Device
from ...runtime.launcher import ceil_div, clamp
from . import h100
from .work import Traffic, Work

WARP_COLUMNS = 32 * 8  # that a warp takes in one turn
BYTES_IN_FLIGHT = 36 * 1024  # for each SM, going backward; both more and less measure slower
WIDEST_PAIR = 16384
WIDEST_TEAM = 65536
SM_REGISTERS = 65536


class Widest(NamedTuple):
    """Past these widths, reading a row twice costs less than spilling it."""

    forward: int
    backward: int


WIDEST = {
    Work.LEAN: Widest(forward=40960, backward=16384),
    Work.AFFINE: Widest(forward=40960, backward=12288),
    Work.RESIDUAL: Widest(forward=32768, backward=12288),
    Work.SUBSET: Widest(forward=32768, backward=12288),
    Work.ACTIVATED: Widest(forward=32768, backward=12288),
    Work.ROTARY: Widest(forward=16384, backward=8192),
    Work.GATED: Widest(forward=28672, backward=10240),
    Work.BRANCH: Widest(forward=28672, backward=8192),
    Work.HEAVY: Widest(forward=20480, backward=8192),
}
WIDEST_IN_FLOAT32 = {
    Work.LEAN: Widest(forward=32768, backward=16384),
    Work.AFFINE: Widest(forward=32768, backward=12288),
    Work.RESIDUAL: Widest(forward=24576, backward=12288),
    Work.SUBSET: Widest(forward=24576, backward=10240),
    Work.ACTIVATED: Widest(forward=32768, backward=10240),
    Work.ROTARY: Widest(forward=16384, backward=8192),
    Work.GATED: Widest(forward=20480, backward=8192),
    Work.BRANCH: Widest(forward=20480, backward=8192),
    Work.HEAVY: Widest(forward=16384, backward=8192),
}


class Tiling(NamedTuple):
    rows: int
    block: int
    warps: int
    stages: int = 1  # backward only, like the next four
    programs: int = 1  # on each SM, all of which must fit it at once
    reload: bool = False  # whether to load the parameters at every step, which spares their registers
    paired: bool = False  # whether a row's two chunks each take the other's sums too, in one pass
    in_teams: bool = False  # whether a row's chunks exchange their sums as they run, in one pass
    registers: int | None = None  # forward only: a cap for each thread, so that more programs fit an SM


def _warps(width: int, turns: int) -> int:
    """The fewest that cover the width in that many turns."""
    return next_power_of_2(ceil_div(width, turns * WARP_COLUMNS))


def _widest(work: Work, traffic: Traffic) -> Widest:
    return (WIDEST_IN_FLOAT32 if traffic.float32_rows else WIDEST)[work]


def default_forward(width: int, work: Work, traffic: Traffic) -> Tiling:
    """Few warps with several turns each, since only a last turn has idle lanes."""
    if width > _widest(work, traffic).forward:
        return Tiling(rows=1, block=4096, warps=8)
    block, most_warps = max(next_power_of_2(width), 8), 32 if work in (Work.LEAN, Work.AFFINE) else 16
    if block <= 512:  # an SM takes only 32 programs, so those that load very little go in twos
        warps = 2 if traffic.loaded_bytes == 2 and work is not Work.ROTARY else 1
        return Tiling(rows=warps * 512 // block, block=block, warps=warps)
    turns = 2 if width == block <= 4096 else 3 if width <= 3072 else 5
    if work is Work.ROTARY:  # each side of a pair is a vector, so turns come in twos
        turns = 6
    return Tiling(rows=1, block=block, warps=min(_warps(width, turns), most_warps))


def default_backward(width: int, work: Work, traffic: Traffic) -> Tiling:
    """An SM gets 8 warps, which can have every register there is, or more where 8 would load too little."""
    if width > _widest(work, traffic).backward:
        if work is Work.AFFINE and width <= WIDEST_PAIR:
            return Tiling(rows=1, block=WIDEST_PAIR // 2, warps=8, reload=True, paired=True)
        width = 2048
    block = max(next_power_of_2(width), 8)
    if width <= 512:
        rows, warps = 1024 // block, 2 if work is Work.ROTARY else 4  # each side of a pair is a vector
    else:
        turns, most_warps = 2 if width <= 2048 else 3, 8 if traffic.float32_rows else 16
        rows, warps = 1, min(_warps(width, turns), most_warps)
    programs, step_bytes = max(8 // warps, 1), rows * width * traffic.loaded_bytes
    has_spare_registers = width <= 2048 and work not in (Work.BRANCH, Work.HEAVY)
    if has_spare_registers and 2 * programs * step_bytes < BYTES_IN_FLIGHT:
        waits_for_tables = work is Work.ROTARY and not traffic.table_bytes  # as they are not in the pipeline
        programs = (16 if waits_for_tables else 12) // warps
    crowded = warps == 16 or width > 2 * warps * WARP_COLUMNS
    reload = width > 8192 or (crowded and work is Work.HEAVY) or (warps == 16 and work is Work.ACTIVATED)
    return Tiling(rows=rows, block=block, warps=warps, programs=programs, reload=reload)


def forward(width: int, work: Work, traffic: Traffic, device: Device) -> Tiling:
    changes = h100.changes(h100.FORWARD, width, work, traffic) if device.hopper else {}
    tiling = default_forward(width, work, traffic)._replace(**changes)
    return tiling._replace(warps=min(tiling.warps, device.max_warps))


def backward(width: int, work: Work, traffic: Traffic, device: Device) -> Tiling:
    changes = h100.changes(h100.BACKWARD, width, work, traffic) if device.hopper else {}
    tiling = default_backward(width, work, traffic)._replace(**changes)
    tiles, chunks_read = tiling.programs * tiling.rows, 1 + tiling.paired
    step_bytes = tiles * min(width, tiling.block) * traffic.loaded_bytes
    stages = changes.get("stages", 1 + clamp(ceil_div(BYTES_IN_FLIGHT, step_bytes), 2, 4))

    # Every stage but the first has a buffer in shared memory.
    element_bytes = (
        chunks_read * traffic.loaded_bytes + traffic.table_bytes + tiling.reload * traffic.parameter_bytes
    )
    # Loads that are not vectors of eight, as the masks are, change their layout there too.
    changes_layout = traffic.float32_rows or traffic.float32_parameters or width % 8 > 0
    room = device.shared_bytes - tiling.programs * 2048 - 4 * tiles * tiling.block * changes_layout
    return tiling._replace(stages=clamp(1 + room // (tiles * tiling.block * element_bytes), 1, stages))


def _suits_wide_kernels(width: int, work: Work, itemsize: int, device: Device) -> bool:
    is_plain = work in (Work.LEAN, Work.AFFINE) and itemsize == 2 and width % 8 == 0
    return device.nvidia and device.hopper and is_plain and width <= WIDEST_TEAM


def wide_forward(width: int, work: Work, itemsize: int, device: Device) -> Tiling | None:
    """For a plain norm's own forward kernel on wide rows, where that beats the shared loop."""
    if not _suits_wide_kernels(width, work, itemsize, device) or width <= WIDEST_PAIR:
        return None
    whole_sm = Tiling(rows=1, block=next_power_of_2(width), warps=32)
    return whole_sm._replace(**h100.TWO_AN_SM) if width <= 28672 else whole_sm


def wide_backward(width: int, work: Work, itemsize: int, device: Device) -> Tiling | None:
    """For teams, where one program cannot hold a row. Narrow chunks idle fewer lanes, but 16 is the most."""
    if not _suits_wide_kernels(width, work, itemsize, device) or width <= WIDEST[work].backward:
        return None
    block, warps, programs = (2048, 2, 4) if width <= WIDEST_TEAM // 2 else (4096, 4, 2)
    if ceil_div(width, block) > device.sms * programs:  # part of a team would wait for ever
        return None
    return Tiling(rows=1, block=block, warps=warps, stages=3, programs=programs, in_teams=True)


def register_share(tiling: Tiling) -> int | None:
    """A backward thread's cap, with which an SM holds all its programs, whichever Triton compiles them."""
    warps = tiling.warps * tiling.programs
    return SM_REGISTERS // (32 * warps) // 8 * 8 if warps > 8 else None
