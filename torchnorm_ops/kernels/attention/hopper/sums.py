"""A consumer's arithmetic: the products and the silu for each streamed tile.

The two sums are `graded`, of score gradients times q or k, and `weighted`, of weights times v or dout. One
that the role does not need stays zero, and is compiled away.

Own tiles stay in shared memory. In registers they save neither time nor power, and ptxas overwrites an
operand that it should keep through the loop if the weights have the same shape.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...gluon.ring import release
from ..tile.ranges import streamed_at
from ..tile.schedule import index_at
from ..tile.weights import masked_silu
from . import setting
from .queue import ROWS
from .ragged import matrix
from .stream import release_v, share, take_qk, take_v

FEW = gl.constexpr(setting.FEW_CONTEXT_TOKENS)


class Tile(NamedTuple):
    first: Any  # its first token's index in the sequence
    number: Any  # its place in shared memory
    qk: Any
    v: Any


class Place(NamedTuple):
    """Where a group's own tiles lie."""

    owned: Any
    number: Any
    first: Any


class Feed(NamedTuple):
    """An item's streamed tiles."""

    stream: Any
    start: Any  # the ring's count at the schedule's first step
    schedule: Any
    ranges: Any  # None, or what takes the schedule's place


class Silu(NamedTuple):
    """What turns scores into the factors of a product."""

    rule: Any
    half_alpha: Any
    shrink: Any  # 1, but for a second attempt in float16


class Sums(NamedTuple):
    graded: Any
    weighted: Any


@gluon.constexpr_function
def product_layout(columns):
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.jit
def cells_in(LAYOUT: gl.constexpr, COLUMNS: gl.constexpr):
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return row[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def zeros(COLUMNS: gl.constexpr):
    return gl.zeros([ROWS, COLUMNS], gl.float32, product_layout(COLUMNS))


@gluon.jit
def start_dots(own, streamed):
    """own @ streamed.T"""
    blank = zeros(streamed.shape[0])
    return warpgroup_mma(own, streamed.permute((1, 0)), blank, use_acc=False, is_async=True)


@gluon.jit
def as_operand(factors, silu, streamed):
    """Rounds the factors for a product with the streamed tile."""
    if streamed.dtype.is_fp16():
        factors *= silu.shrink
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, product_layout(streamed.shape[1]), k_width=2)
    return gl.convert_layout(factors.to(streamed.dtype), LAYOUT)


@gluon.jit
def silu_of(scores, own_first, feed, step, silu, SETTING: gl.constexpr, ROLE: gl.constexpr):
    first = streamed_at(step, feed.schedule, feed.ranges, ROWS)
    return masked_silu(
        scores,
        silu.half_alpha,
        None,
        first if ROLE.as_keys else own_first,
        own_first if ROLE.as_keys else first,
        cells_in(product_layout(scores.shape[1]), scores.shape[1]),
        silu.rule,
        ranges=feed.ranges,
        step=step,
        TRANSPOSED=ROLE.as_keys,
        CAUSAL=SETTING.causal,
        RANGES=SETTING.ranges,
        APPROXIMATE=True,
    )


@gluon.jit
def own_tile(place, zero):
    """A zero that the compiler cannot foresee makes it compute the tiles' addresses anew."""
    number = place.number + zero
    return Tile(place.first, place.number, matrix(place.owned.qk, number), matrix(place.owned.v, number))


@gluon.jit
def add_step(sums, own, feed, step, silu, TOKENS: gl.constexpr, SETTING: gl.constexpr, ROLE: gl.constexpr):
    """Adds the first tokens of this step's tiles, and releases them."""
    graded, weighted = sums
    stream, count = feed.stream, feed.start + step
    qk = take_qk(stream, count).slice(0, TOKENS)
    scores = start_dots(own.qk, qk)
    v = take_v(stream, count).slice(0, TOKENS)
    if ROLE.sums_dscores:
        dweights = start_dots(own.v, v)
    scores = warpgroup_mma_wait(1 if ROLE.sums_dscores else 0, deps=[scores])
    weights, derivative = silu_of(scores, own.first, feed, step, silu, SETTING, ROLE)
    if ROLE.sums_dscores:
        dweights = warpgroup_mma_wait(0, deps=[dweights])
    if ROLE.sums_weights:
        weighted = warpgroup_mma(as_operand(weights, silu, v), v, weighted, is_async=True)
    else:
        release_v(stream, count)
    if ROLE.sums_dscores:
        dscores = dweights + dweights * derivative
        graded = warpgroup_mma(as_operand(dscores, silu, qk), qk, graded, is_async=True)
        if ROLE.adds_to_dq:
            share(stream.exchange, count, own.number, dscores.to(qk.dtype), SETTING.groups)
        graded = warpgroup_mma_wait(0, deps=[graded])
    if ROLE.sums_weights:
        weighted = warpgroup_mma_wait(0, deps=[weighted])
        release_v(stream, count)
    release(stream.ring, count)
    return Sums(graded, weighted)


@gluon.jit
def add_context(sums, place, feed, silu, SETTING: gl.constexpr, ROLE: gl.constexpr):
    """Adds the first tile of queries, for later keys. Only its context tokens see those."""
    # ptxas 12.8 would compute the own tiles' addresses only in this branch, and use them after it too.
    own = own_tile(place, index_at(0, feed.schedule, ROWS))
    return add_step(sums, own, feed, 0, silu, FEW, SETTING, ROLE)


@gluon.jit
def finish_step(weighted, weights, stream, count):
    weighted = warpgroup_mma(weights, take_v(stream, count), weighted, is_async=True)
    weighted = warpgroup_mma_wait(0, deps=[weighted])
    release(stream.ring, count)
    return weighted


@gluon.jit
def add_run(sums, place, feed, low, high, silu, SETTING: gl.constexpr, ROLE: gl.constexpr):
    """Adds and releases the tiles from step `low` up to `high`."""
    if SETTING.lags:
        # A step's second product follows the next step's first, so that one wait serves both.
        own, stream = own_tile(place, 0), feed.stream
        weighted, weights = sums.weighted, as_operand(zeros(ROWS), silu, own.v)
        for step in range(low, high):
            pending = start_dots(own.qk, take_qk(stream, feed.start + step))
            if step > low:
                weighted = finish_step(weighted, weights, stream, feed.start + step - 1)
            scores = warpgroup_mma_wait(0, deps=[pending])
            weights = as_operand(silu_of(scores, own.first, feed, step, silu, SETTING, ROLE)[0], silu, own.v)
        if high > low:
            weighted = finish_step(weighted, weights, stream, feed.start + high - 1)
        sums = Sums(sums.graded, weighted)
    else:
        for step in range(low, high):
            own = own_tile(place, step >> 30 if SETTING.recomputes_addresses else 0)
            sums = add_step(sums, own, feed, step, silu, ROWS, SETTING, ROLE)
    return sums
