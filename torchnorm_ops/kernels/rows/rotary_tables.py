"""The gradients of the rotary tables. They take a pass of their own, since few models need them."""

import math

import triton
import triton.language as tl

from ...meta.common import Empty, Launch
from ...meta.rotary import Backward, Gradients
from ..common.tile import load_parameter, rounded
from ..runtime.device import device_of
from ..runtime.launcher import Launcher, ceil_div
from ..runtime.layout import contiguous
from .shared.launch import rounding_to

_TILE = 1024


@triton.jit
def normed_at(x_ptr, weight_ptr, column, mask, rstd, weight_offset, ROUND_TO: tl.constexpr):
    xhat = rounded(tl.load(x_ptr + column, mask, other=0.0).to(tl.float32) * rstd, ROUND_TO)
    return xhat * load_parameter(weight_ptr, column, mask, 1.0, weight_offset)


@triton.jit(do_not_specialize=["tokens"])
def rotary_table_gradients(
    x_ptr,
    weight_ptr,
    dy_ptr,
    stats_ptr,
    dcos_ptr,
    dsin_ptr,
    tokens,
    weight_offset,
    INTERLEAVED: tl.constexpr,
    ACROSS_HEADS: tl.constexpr,
    ROUND_TO: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    ROTATED: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """dcos = Σ dy·normed, and dsin = Σ dy·quarter_turn(normed), over a token's heads"""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :] + tl.zeros((TOKENS, 1), tl.int32)
    mask = (token < tokens) & (column < ROTATED)
    DISTANCE: tl.constexpr = 1 if INTERLEAVED else ROTATED // 2
    is_left = column % 2 == 0 if INTERLEAVED else column < DISTANCE
    partner = tl.where(is_left, column + DISTANCE, column - DISTANCE)
    dcos, dsin = tl.zeros((TOKENS, BLOCK), tl.float32), tl.zeros((TOKENS, BLOCK), tl.float32)
    for head in range(HEADS):
        row = token * HEADS + head
        rstd = tl.load(stats_ptr + (token if ACROSS_HEADS else row), token < tokens, other=0.0)
        its_weight = None if weight_ptr is None else weight_ptr + head * WEIGHT_STRIDE
        dy = tl.load(dy_ptr + row * HEAD + column, mask, other=0.0).to(tl.float32)
        dcos += dy * normed_at(x_ptr + row * HEAD, its_weight, column, mask, rstd, weight_offset, ROUND_TO)
        dsin += dy * normed_at(x_ptr + row * HEAD, its_weight, partner, mask, rstd, weight_offset, ROUND_TO)
    if dcos_ptr is not None:
        tl.store(dcos_ptr + token * ROTATED + column, dcos, mask)
    if dsin_ptr is not None:
        tl.store(dsin_ptr + token * ROTATED + column, tl.where(is_left, -dsin, dsin), mask)


def with_table_gradients(a: Backward, launch_others: Launch) -> Launch:
    (heads, size), rotated = map(int, a.x.shape[-2:]), int(a.cos.shape[-1])
    if not (a.needs.cos or a.needs.sin) or not rotated:
        return launch_others
    block = min(triton.next_power_of_2(rotated), _TILE)
    constants = dict(
        INTERLEAVED=a.interleaved,
        ACROSS_HEADS=a.across_heads,
        ROUND_TO=rounding_to(a.x.dtype, wanted=a.round_before_weight),
        WEIGHT_STRIDE=0 if a.weight is None or a.weight.dim() == 1 else size,
        HEADS=heads,
        HEAD=size,
        ROTATED=rotated,
        TOKENS=_TILE // block,
        BLOCK=block,
    )
    launcher = Launcher(rotary_table_gradients, device_of(a.x), constants=constants, warps=4)

    def launch(a: Backward, grads: Gradients, empty: Empty) -> None:
        launch_others(a, grads, empty)
        tokens = math.prod(a.x.shape[:-2])
        launcher.launch(
            (ceil_div(tokens, _TILE // block), ceil_div(rotated, block)),
            x_ptr=contiguous(a.x),
            weight_ptr=contiguous(a.weight),
            dy_ptr=contiguous(a.dy),
            stats_ptr=contiguous(a.stats),
            dcos_ptr=grads.cos,
            dsin_ptr=grads.sin,
            tokens=tokens,
            weight_offset=a.weight_offset or None,
        )

    return launch
