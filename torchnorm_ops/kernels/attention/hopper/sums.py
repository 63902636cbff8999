"""A consumer's arithmetic: the products and the silu for one streamed tile.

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
from .queue import ROWS
from .ragged import matrix
from .ring import release, slot_at, wait_until_full


class Tile(NamedTuple):
    first: Any  # its first token's index in the sequence
    qk: Any
    v: Any


class Run(NamedTuple):
    """Some consecutive steps of the schedule that a ring streams."""

    low: Any
    high: Any
    schedule: Any
    stream: Any
    streamed: Any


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
def as_operand(factors, shrink, streamed):
    """Rounds the factors for a product with the streamed tile."""
    if streamed.dtype.is_fp16():
        factors *= shrink
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, product_layout(streamed.shape[1]), k_width=2)
    return gl.convert_layout(factors.to(streamed.dtype), LAYOUT)


@gluon.jit
def silu_of(scores, own, tile, rule, half_alpha, SETTING: gl.constexpr, ROLE: gl.constexpr):
    return masked_silu(
        scores,
        half_alpha,
        tile.first if ROLE.as_keys else own.first,
        own.first if ROLE.as_keys else tile.first,
        cells_in(product_layout(scores.shape[1]), scores.shape[1]),
        rule,
        TRANSPOSED=ROLE.as_keys,
        CAUSAL=SETTING.causal,
        APPROXIMATE=True,
    )


@gluon.jit
def add_tile(sums, own, tile, rule, half_alpha, shrink, SETTING: gl.constexpr, ROLE: gl.constexpr):
    graded, weighted = sums
    scores = start_dots(own.qk, tile.qk)
    if ROLE.sums_dscores:
        dweights = start_dots(own.v, tile.v)
    scores = warpgroup_mma_wait(1 if ROLE.sums_dscores else 0, deps=[scores])
    weights, derivative = silu_of(scores, own, tile, rule, half_alpha, SETTING, ROLE)
    if ROLE.sums_dscores:
        dweights = warpgroup_mma_wait(0, deps=[dweights])
    if ROLE.sums_weights:
        weighted = warpgroup_mma(as_operand(weights, shrink, tile.v), tile.v, weighted, is_async=True)
    if ROLE.sums_dscores:
        dscores = as_operand(dweights + dweights * derivative, shrink, tile.qk)
        graded = warpgroup_mma_wait(0, deps=[warpgroup_mma(dscores, tile.qk, graded, is_async=True)])
    if ROLE.sums_weights:
        weighted = warpgroup_mma_wait(0, deps=[weighted])
    return Sums(graded, weighted)


@gluon.jit
def tile_at(step, schedule, stream, streamed):
    """Waits for the tile. `streamed` is the ring's count at the schedule's first step."""
    stage = wait_until_full(stream, streamed + step)
    return Tile(
        index_at(step, schedule, stream.qk.shape[4]), matrix(stream.qk, stage), matrix(stream.v, stage)
    )


@gluon.jit
def add_weighted(weighted, weights, stream, count):
    pending = warpgroup_mma(weights, matrix(stream.v, slot_at(stream, count)), weighted, is_async=True)
    weighted = warpgroup_mma_wait(0, deps=[pending])
    release(stream, count)
    return weighted


@gluon.jit
def add_run(sums, own, run, rule, half_alpha, shrink, SETTING: gl.constexpr, ROLE: gl.constexpr):
    """Adds and releases the tiles of a run."""
    if SETTING.lags:
        # Each tile's second product follows the next tile's first, which saves a wait on the tensor cores.
        weighted, weights = sums.weighted, as_operand(zeros(SETTING.step), shrink, own.v)
        for step in range(run.low, run.high):
            tile = tile_at(step, run.schedule, run.stream, run.streamed)
            pending = start_dots(own.qk, tile.qk)
            if step > run.low:
                weighted = add_weighted(weighted, weights, run.stream, run.streamed + step - 1)
            scores = warpgroup_mma_wait(0, deps=[pending])
            weights = as_operand(
                silu_of(scores, own, tile, rule, half_alpha, SETTING, ROLE)[0], shrink, tile.v
            )
        if run.high > run.low:
            weighted = add_weighted(weighted, weights, run.stream, run.streamed + run.high - 1)
        sums = Sums(sums.graded, weighted)
    else:
        for step in range(run.low, run.high):
            tile = tile_at(step, run.schedule, run.stream, run.streamed)
            sums = add_tile(sums, own, tile, rule, half_alpha, shrink, SETTING, ROLE)
            release(run.stream, run.streamed + step)
    return sums
