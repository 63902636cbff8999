"""Key ranges in the attention kernels: the mask, and the list of tiles to visit in place of a schedule.

`visits.py` prepares both. A query's range is an int64: its length in the high half, and its start in the low.

A list names its first LISTED tiles. Any further steps go to the tiles that follow the last of those, which
keeps memory linear and still suits a mask that is either sparse or one long run.
"""

import triton
import triton.language as tl

from .schedule import index_at

MOST_GROUPS = tl.constexpr(4)  # of STEP rows in a tile. On Hopper, each is a consumer's.
ALL_GROUPS = tl.constexpr(0b1111)
# A list's fields.
STEPS = tl.constexpr(0)
WHOLE_END = tl.constexpr(1)  # the steps past the listed ones and before this one need no mask
LOW = tl.constexpr(2)  # for each group, its first step
HIGH = tl.constexpr(6)  # and one past its last
TILES = tl.constexpr(10)  # each has a bit for every group that needs no mask there, then the tile's number
LISTED = tl.constexpr(246)
LIST_SIZE = tl.constexpr(256)


@triton.constexpr_function
def ranges_type():
    """The ranges from a sequence's index 0 on, one tile's list, and a bit for each group served."""
    from collections import namedtuple

    return namedtuple("Ranges", "pointer visits groups")


@triton.jit
def ranges_of(ranges_ptr, visits_ptr, query_start, slot, groups, RANGES: tl.constexpr):
    pointer = ranges_ptr + query_start.to(tl.int64) * RANGES
    return ranges_type()(pointer, visits_ptr + slot * LIST_SIZE, tl.cast(groups, tl.int32))


@triton.jit
def step_count(schedule, ranges):
    """Here and in `streamed_at`, the ranges may be None."""
    return schedule.steps if ranges is None else tl.load(ranges.visits + STEPS)


@triton.jit
def streamed_at(step, schedule, ranges, STEP: tl.constexpr):
    """The first index of the tile that this step visits."""
    if ranges is None:
        index = index_at(step, schedule, STEP)
    else:
        listed = tl.minimum(step, LISTED - 1)
        tile = (tl.load(ranges.visits + TILES + listed) >> MOST_GROUPS) + (step - listed)
        index = schedule.origin + tile * STEP
    return index


@triton.jit
def all_in_range(step, ranges):
    entry = tl.load(ranges.visits + TILES + tl.minimum(step, LISTED - 1))
    return tl.where(
        step < LISTED, entry & ranges.groups == ranges.groups, step < tl.load(ranges.visits + WHOLE_END)
    )


@triton.jit
def in_range(i, j, length, ranges, RANGES: tl.constexpr):
    inside = False
    for index in tl.static_range(RANGES):
        packed = tl.load(ranges.pointer + i.to(tl.int64) * RANGES + index, (i >= 0) & (i < length), other=0)
        inside |= (j - packed.to(tl.int32)).to(tl.uint32) < (packed >> 32).to(tl.uint32)
    return inside


@triton.jit
def prefetch(pointers):
    """To the L1 cache. Like an overlap, it needs an NVIDIA GPU, and Inductor cannot analyze it."""
    tl.inline_asm_elementwise(
        "prefetch.global.L1 [$1]; mov.b32 $0, 0;",
        "=r,l",
        [pointers.to(tl.int64)],
        tl.int32,
        is_pure=False,
        pack=1,
    )
