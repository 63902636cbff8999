"""The consumers' end of the streamed tiles, which every group reads: a pair for each step."""

from typing import Any, NamedTuple

from triton.experimental import gluon

from .ragged import matrix
from .ring import release, slot_at, wait_until_full


class Stream(NamedTuple):
    ring: Any
    v_ring: Any  # None if `ring` guards both tiles of a pair
    qk: Any
    v: Any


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
