"""Rings of shared-memory slots that one warp group fills and others read.

Each side counts the slots that it has been through. That count gives a slot's place and its barriers' phase.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

warp_barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # the name in Triton 3.6


class Ring(NamedTuple):
    full: Any  # a barrier for each slot
    empty: Any


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def allocate_ring(SLOTS: gl.constexpr, READERS: gl.constexpr):
    return Ring(full=allocate_barriers(SLOTS, 1), empty=allocate_barriers(SLOTS, READERS))


@gluon.jit
def slot_at(ring, count):
    return (count.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def phase_at(ring, count):
    return (count.to(gl.uint32) // ring.full.shape[0]).to(gl.int32) & 1


@gluon.jit
def wait_until_empty(ring, count):
    mbarrier.wait(ring.empty.index(slot_at(ring, count)), phase_at(ring, count) ^ 1)
    return slot_at(ring, count)


@gluon.jit
def wait_until_full(ring, count):
    mbarrier.wait(ring.full.index(slot_at(ring, count)), phase_at(ring, count))
    return slot_at(ring, count)


@gluon.jit
def release(ring, count):
    mbarrier.arrive(ring.empty.index(slot_at(ring, count)))
