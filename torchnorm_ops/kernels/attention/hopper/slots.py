"""The slots of items' own tiles, and the numbers that warps pass along with a slot."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


class Owned(NamedTuple):
    """Items' own tiles. A slot has a place for each group."""

    ring: Any
    qk: Any  # tiles of q or k
    v: Any  # tiles of v or dout


class Notes(NamedTuple):
    """Numbers that go with the slots of own tiles."""

    tickets: Any  # from the producer: a slot's ticket, or ~ticket for a second attempt
    overflows: Any  # from each consumer: whether it needs a second attempt


@gluon.jit
def allocate_numbers(COUNT: gl.constexpr):
    return gl.allocate_shared_memory(gl.int32, [COUNT, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def write_number(cell, number):
    cell.store(gl.full([1], number, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))


@gluon.jit
def read_number(cell):
    return gl.max(cell.load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)
