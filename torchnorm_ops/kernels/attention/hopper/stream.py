"""The consumers' end of the streamed tiles, which every group reads: a pair for each step."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ...gluon.ring import (
    Ring,
    allocate_barriers,
    release,
    slot_at,
    wait_until_empty,
    wait_until_full,
    warp_barrier,
)
from . import setting
from .queue import ROWS
from .ragged import matrix

EXCHANGES = gl.constexpr(setting.EXCHANGES)


class Exchange(NamedTuple):
    """With five products: every group's score gradients for a step, which all of them read."""

    ring: Any
    tiles: Any


class Stream(NamedTuple):
    ring: Any
    v_ring: Any  # None if `ring` guards both tiles of a pair
    qk: Any
    v: Any
    exchange: Any  # or None


@gluon.jit
def allocate_exchange(dtype, GROUPS: gl.constexpr):
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
    return Exchange(
        Ring(full=allocate_barriers(EXCHANGES, GROUPS), empty=allocate_barriers(EXCHANGES, GROUPS)),
        tiles=gl.allocate_shared_memory(dtype, [EXCHANGES * GROUPS, ROWS, ROWS], LAYOUT),
    )


@gluon.jit
def share(exchange, count, group, dscores, GROUPS: gl.constexpr):
    slot = wait_until_empty(exchange.ring, count)
    exchange.tiles.index(slot * GROUPS + group).store(dscores)
    fence_async_shared()
    warp_barrier()
    mbarrier.arrive(exchange.ring.full.index(slot))


@gluon.jit
def take_qk(stream, count):
    return matrix(stream.qk, wait_until_full(stream.ring, count))


@gluon.jit
def take_v(stream, count):
    """Must follow `take_qk`."""
    stage = slot_at(stream.ring, count) if stream.v_ring is None else wait_until_full(stream.v_ring, count)
    return matrix(stream.v, stage)


@gluon.jit
def release_v(stream, count):
    if stream.v_ring is not None:
        release(stream.v_ring, count)


@gluon.jit
def pass_over(stream, start, end):
    """Releases slots unread. It waits for each, or a release could count towards the slot's last use."""
    for count in range(start, end):
        wait_until_full(stream.ring, count)
        release(stream.ring, count)
        if stream.v_ring is not None:
            wait_until_full(stream.v_ring, count)
            release(stream.v_ring, count)
