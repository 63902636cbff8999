"""A consumer's arithmetic: the products and the silu for each streamed tile.

The two sums are `graded`, of score gradients times q or k, and `weighted`, of weights times v or dout. One
that the role does not need stays zero, and is compiled away.

Own tiles stay in shared memory. In registers they are no faster, and ptxas overwrites an operand that it
should keep through the loop if the weights have the same shape.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..schedule import index_at
from ..weights import masked_silu
from . import setting
from .queue import ROWS
from .ragged import matrix
from .ring import release, slot_at, wait_until_full

FEW = gl.constexpr(setting.FEW_CONTEXT_TOKENS)


class Tile(NamedTuple):
    first: Any  # its first token's index in the sequence
    qk: Any
    v: Any


class Feed(NamedTuple):
    """An item's streamed tiles."""

    ring: Any
    start: Any  # the ring's count at the schedule's first step
    schedule: Any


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
def silu_of(scores, own, tile, silu, SETTING: gl.constexpr, ROLE: gl.constexpr):
    return masked_silu(
        scores,
        silu.half_alpha,
        tile.first if ROLE.as_keys else own.first,
        own.first if ROLE.as_keys else tile.first,
        cells_in(product_layout(scores.shape[1]), scores.shape[1]),
        silu.rule,
        TRANSPOSED=ROLE.as_keys,
        CAUSAL=SETTING.causal,
        APPROXIMATE=True,
    )


@gluon.jit
def add_tile(sums, own, tile, silu, SETTING: gl.constexpr, ROLE: gl.constexpr):
    graded, weighted = sums
    scores = start_dots(own.qk, tile.qk)
    if ROLE.sums_dscores:
        dweights = start_dots(own.v, tile.v)
    scores = warpgroup_mma_wait(1 if ROLE.sums_dscores else 0, deps=[scores])
    weights, derivative = silu_of(scores, own, tile, silu, SETTING, ROLE)
    if ROLE.sums_dscores:
        dweights = warpgroup_mma_wait(0, deps=[dweights])
    if ROLE.sums_weights:
        weighted = warpgroup_mma(as_operand(weights, silu, tile.v), tile.v, weighted, is_async=True)
    if ROLE.sums_dscores:
        dscores = as_operand(dweights + dweights * derivative, silu, tile.qk)
        graded = warpgroup_mma_wait(0, deps=[warpgroup_mma(dscores, tile.qk, graded, is_async=True)])
    if ROLE.sums_weights:
        weighted = warpgroup_mma_wait(0, deps=[weighted])
    return Sums(graded, weighted)


@gluon.jit
def wait_for_tile(feed, step, SETTING: gl.constexpr):
    stage = wait_until_full(feed.ring, feed.start + step)
    first = index_at(step, feed.schedule, SETTING.step)
    return Tile(first, matrix(feed.ring.qk, stage), matrix(feed.ring.v, stage))


@gluon.jit
def add_context(sums, own, feed, silu, SETTING: gl.constexpr, ROLE: gl.constexpr):
    """Adds and releases the first tile of queries, for later keys. Only its context tokens see those."""
    tile = wait_for_tile(feed, 0, SETTING)
    context = Tile(tile.first, tile.qk.slice(0, FEW), tile.v.slice(0, FEW))
    sums = add_tile(sums, own, context, silu, SETTING, ROLE)
    release(feed.ring, feed.start)
    return sums


@gluon.jit
def finish_tile(weighted, weights, feed, step):
    values = matrix(feed.ring.v, slot_at(feed.ring, feed.start + step))
    weighted = warpgroup_mma_wait(0, deps=[warpgroup_mma(weights, values, weighted, is_async=True)])
    release(feed.ring, feed.start + step)
    return weighted


@gluon.jit
def add_run(sums, own, feed, low, high, silu, SETTING: gl.constexpr, ROLE: gl.constexpr):
    """Adds and releases the tiles from step `low` up to `high`."""
    if SETTING.lags:
        # A tile's second product follows the next tile's first, so that one wait serves both.
        weighted, weights = sums.weighted, as_operand(zeros(SETTING.step), silu, own.v)
        for step in range(low, high):
            tile = wait_for_tile(feed, step, SETTING)
            pending = start_dots(own.qk, tile.qk)
            if step > low:
                weighted = finish_tile(weighted, weights, feed, step - 1)
            scores = warpgroup_mma_wait(0, deps=[pending])
            weights = as_operand(silu_of(scores, own, tile, silu, SETTING, ROLE)[0], silu, tile.v)
        if high > low:
            weighted = finish_tile(weighted, weights, feed, high - 1)
        sums = Sums(sums.graded, weighted)
    else:
        for step in range(low, high):
            sums = add_tile(sums, own, wait_for_tile(feed, step, SETTING), silu, SETTING, ROLE)
            release(feed.ring, feed.start + step)
    return sums
