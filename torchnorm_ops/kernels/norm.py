"""Plain norms: layer, RMS and swish."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..meta.common import Results
from ..meta.norm import Backward, Forward
from . import rows
from .partials import let_next_kernel_start
from .tile import (
    activate,
    activate_grad,
    load,
    load_parameter,
    measure,
    no_moments,
    restandardize,
    sigmoid,
    standardize,
    standardize_grad,
    store,
    store_partial,
    tile_lanes,
    tile_lines,
)
from .wide import forward_steps, in_order, own_chunk, visit


@triton.jit(do_not_specialize=["lines"])
def norm_forward(
    x_ptr, weight_ptr, bias_ptr, y_ptr, stats_ptr, lines, x_gap, eps, weight_offset,
    CENTER: tl.constexpr, ACTIVATION: tl.constexpr, ROUND: tl.constexpr,
    WIDTH: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tile_lines(tl.program_id(0), LINES)
    live, moments = row < lines, no_moments(row, WIDTH, BLOCK)
    for step in range(forward_steps(WIDTH, BLOCK)):
        first, measures, writes = visit(step, WIDTH, BLOCK)
        lane = tile_lanes(first, LINES, BLOCK)
        mask = live & (lane < WIDTH)
        x = load(x_ptr, row, lane, mask, WIDTH, x_gap)
        if measures:
            moments = measure(x, first, moments, CENTER, WIDTH)
        if writes:
            xhat = standardize(x, row, live, moments, eps, stats_ptr, CENTER, WIDTH)
            if ROUND:
                xhat = xhat.to(x_ptr.dtype.element_ty).to(tl.float32)
            weight = load_parameter(weight_ptr, lane, lane < WIDTH, 1.0, weight_offset)
            normed = xhat * weight + load_parameter(bias_ptr, lane, lane < WIDTH, 0.0)
            y = x * sigmoid(normed) if ACTIVATION == "swish" else activate(normed, ACTIVATION)
            store(y_ptr, row, lane, mask, WIDTH, y)


@triton.jit(do_not_specialize=["lines"])
def norm_backward(
    x_ptr, dy_ptr, weight_ptr, bias_ptr, stats_ptr, dx_ptr, dweight_ptr, dbias_ptr, survey_out, survey_in,
    lines, x_gap, dy_gap, eps, weight_offset,
    CENTER: tl.constexpr, ACTIVATION: tl.constexpr, ROUND: tl.constexpr,
    WIDTH: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    RELOAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    let_next_kernel_start(OVERLAP)
    lane = tile_lanes(own_chunk(WIDTH, BLOCK), LINES, BLOCK)
    weight = load_parameter(weight_ptr, lane, lane < WIDTH, 1.0, weight_offset)
    bias = load_parameter(bias_ptr, lane, lane < WIDTH, 0.0)
    dweight, dbias = tl.zeros((LINES, BLOCK), tl.float32), tl.zeros((LINES, BLOCK), tl.float32)
    tiles = tl.cdiv(lines, LINES)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        row = tile_lines(in_order(tile, tiles, survey_out), LINES)
        live = row < lines
        mask = live & (lane < WIDTH)
        x = load(x_ptr, row, lane, mask, WIDTH, x_gap)
        dy = load(dy_ptr, row, lane, mask, WIDTH, dy_gap)
        if RELOAD:
            weight = load_parameter(weight_ptr, lane, lane < WIDTH, 1.0, weight_offset)
            bias = load_parameter(bias_ptr, lane, lane < WIDTH, 0.0)
        xhat, rstd = restandardize(x, row, live, stats_ptr, CENTER)
        weighted = xhat.to(x_ptr.dtype.element_ty).to(tl.float32) if ROUND else xhat
        normed = weighted * weight + bias
        if ACTIVATION == "swish":
            dnormed = activate_grad(dy * x, normed, "sigmoid")
        else:
            dnormed = activate_grad(dy, normed, ACTIVATION)
        dweight += dnormed * weighted
        dbias += dnormed
        outer = dy * sigmoid(normed) if ACTIVATION == "swish" else None
        dx = standardize_grad(
            dnormed * weight, xhat, rstd, row, live, lane, survey_out, survey_in, CENTER, WIDTH, outer
        )
        store(dx_ptr, row, lane, mask, WIDTH, dx)
    store_partial(dweight_ptr, dweight, WIDTH)
    store_partial(dbias_ptr, dbias, WIDTH)


def _call(kernel: Any, a: Forward, streamed: tuple[Tensor, ...], *saved: Tensor) -> rows.Call:
    width = int(a.x.shape[-1])
    activated = a.activation != "none"
    arrays = (1 + activated, 6 if activated else 4 + (a.bias is not None))
    return rows.Call(
        kernel, a.x, a.x.numel() // width, width, arrays, streamed, (a.weight, a.bias, *saved), (),
        (a.eps, a.weight_offset or None), (a.center, a.activation, a.round_before_weight),
        held=(a.weight, a.bias),
    )  # fmt: skip


def forward(a: Forward, results: Results) -> None:
    rows.forward(_call(norm_forward, a, (a.x,)), results)


def backward(a: Backward, results: Results) -> None:
    rows.backward(_call(norm_backward, a, (a.x, a.dy), a.stats), results[:1], results[1:])
