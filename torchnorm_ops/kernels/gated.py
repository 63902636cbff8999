"""Norm, multiply, dropout. HEADS is None in the layer form, where a line is a whole row."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..meta import gated as meta
from ..meta.common import Results
from . import rows
from .dropout import drop, keep_mask, load_seed, logical_rows
from .partials import let_next_kernel_start
from .tile import (
    activate,
    activate_grad,
    line_sum,
    load,
    load_parameter,
    measure,
    no_moments,
    restandardize,
    standardize,
    standardize_grad,
    store,
    store_partial,
    tile_lanes,
    tile_lines,
    trim,
)
from .wide import forward_steps, in_order, own_chunk, visit

PRODUCT_STREAM = tl.constexpr(meta.PRODUCT_STREAM)
U_STREAM = tl.constexpr(meta.U_STREAM)
X_STREAM = tl.constexpr(meta.X_STREAM)


@triton.jit
def locate(line, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    """Each line's row, and the column at which it starts."""
    if HEADS is None:
        row, start = line, 0
    else:
        row, start = line // HEADS, (line % HEADS).to(tl.int32) * WIDTH
    return row, start


@triton.jit
def load_affine(weight_ptr, bias_ptr, line, lane, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    if HEADS is None:
        index, mask = lane, lane < WIDTH
    else:
        index, mask = line % HEADS, line >= 0
    return load_parameter(weight_ptr, index, mask, 1.0), load_parameter(bias_ptr, index, mask, 0.0)


@triton.jit
def store_affine_partial(pointer, sums, line, lane, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    if HEADS is None:
        store_partial(pointer, sums, WIDTH)
    elif pointer is not None:
        pointer += tl.program_id(1) * tl.num_programs(0) * line.shape[0]
        tl.store(pointer + line, line_sum(trim(sums, lane, WIDTH)))


@triton.jit(do_not_specialize=["lines", "threshold"])
def gated_forward(
    x_ptr, u_ptr, weight_ptr, bias_ptr, seed_ptr, row_ids_ptr, y_ptr, stats_ptr,
    lines, x_gap, u_gap, threshold, scale, eps,
    HEADS: tl.constexpr, U_BLOCK: tl.constexpr, X_BLOCK: tl.constexpr, ACTIVATION: tl.constexpr,
    RUN: tl.constexpr, ROW: tl.constexpr, Y_ROW: tl.constexpr,
    WIDTH: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    line = tile_lines(tl.program_id(0), LINES)
    live, moments = line < lines, no_moments(line, WIDTH, BLOCK)
    row, start = locate(line, HEADS, WIDTH)
    for step in range(forward_steps(WIDTH, BLOCK)):
        first, measures, writes = visit(step, WIDTH, BLOCK)
        lane = tile_lanes(first, LINES, BLOCK)
        mask, column = live & (lane < WIDTH), start + lane
        x = load(x_ptr, row, column, mask, ROW, x_gap)
        u = load(u_ptr, row, column, mask & writes, ROW, u_gap)

        seed, mask_row = load_seed(seed_ptr), logical_rows(row_ids_ptr, row, live)
        if writes:
            if U_BLOCK is not None:
                keep_u = keep_mask(seed, mask_row, start + first, threshold, U_STREAM, BLOCK, RUN)
                store(y_ptr, row, column, mask, Y_ROW, drop(activate(u, U_BLOCK), keep_u, scale))
            if X_BLOCK:
                keep_x = keep_mask(seed, mask_row, start + first, threshold, X_STREAM, BLOCK, RUN)
                store(y_ptr, row, Y_ROW - 2 * ROW + column, mask, Y_ROW, drop(x, keep_x, scale))
        keep = keep_mask(seed, mask_row, start + first, threshold, PRODUCT_STREAM, BLOCK, RUN)
        if measures:
            moments = measure(x, first, moments, True, WIDTH)
        if writes:
            xhat = standardize(x, line, live, moments, eps, stats_ptr, True, WIDTH)
            weight, bias = load_affine(weight_ptr, bias_ptr, line, lane, HEADS, WIDTH)
            product = (xhat * weight + bias) * activate(u, ACTIVATION)
            store(y_ptr, row, Y_ROW - ROW + column, mask, Y_ROW, drop(product, keep, scale))


@triton.jit(do_not_specialize=["lines", "threshold"])
def gated_backward(
    x_ptr, u_ptr, dy_ptr, weight_ptr, bias_ptr, seed_ptr, row_ids_ptr, stats_ptr,
    dx_ptr, du_ptr, dweight_ptr, dbias_ptr, survey_out, survey_in,
    lines, x_gap, u_gap, dy_gap, threshold, scale, eps,
    HEADS: tl.constexpr, U_BLOCK: tl.constexpr, X_BLOCK: tl.constexpr, ACTIVATION: tl.constexpr,
    RUN: tl.constexpr, ROW: tl.constexpr, Y_ROW: tl.constexpr,
    WIDTH: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    RELOAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    let_next_kernel_start(OVERLAP)
    first_line, first = tile_lines(tl.program_id(0), LINES), own_chunk(WIDTH, BLOCK)
    lane = tile_lanes(first, LINES, BLOCK)
    _, start = locate(first_line, HEADS, WIDTH)
    column, mask_start = start + lane, start + first
    weight, bias = load_affine(weight_ptr, bias_ptr, first_line, lane, HEADS, WIDTH)
    seed = load_seed(seed_ptr)
    dweight, dbias = tl.zeros((LINES, BLOCK), tl.float32), tl.zeros((LINES, BLOCK), tl.float32)
    tiles = tl.cdiv(lines, LINES)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        line = tile_lines(in_order(tile, tiles, survey_out), LINES)
        live = line < lines
        mask = live & (lane < WIDTH)
        row = line // (ROW // WIDTH)
        mask_row = logical_rows(row_ids_ptr, row, live)
        x = load(x_ptr, row, column, mask, ROW, x_gap)
        u = load(u_ptr, row, column, mask, ROW, u_gap)
        if RELOAD:
            weight, bias = load_affine(weight_ptr, bias_ptr, first_line, lane, HEADS, WIDTH)
        xhat, rstd = restandardize(x, line, live, stats_ptr, True)

        keep = keep_mask(seed, mask_row, mask_start, threshold, PRODUCT_STREAM, BLOCK, RUN)
        dproduct = drop(load(dy_ptr, row, Y_ROW - ROW + column, mask, Y_ROW, dy_gap), keep, scale)
        du = activate_grad(dproduct * (xhat * weight + bias), u, ACTIVATION)
        if U_BLOCK is not None:
            keep = keep_mask(seed, mask_row, mask_start, threshold, U_STREAM, BLOCK, RUN)
            du += activate_grad(drop(load(dy_ptr, row, column, mask, Y_ROW, dy_gap), keep, scale), u, U_BLOCK)
        store(du_ptr, row, column, mask, ROW, du)

        dnormed = dproduct * activate(u, ACTIVATION)
        dweight += dnormed * xhat
        dbias += dnormed
        dx = standardize_grad(
            dnormed * weight, xhat, rstd, line, live, lane, survey_out, survey_in, True, WIDTH
        )
        if X_BLOCK:
            keep = keep_mask(seed, mask_row, mask_start, threshold, X_STREAM, BLOCK, RUN)
            dx += drop(load(dy_ptr, row, Y_ROW - 2 * ROW + column, mask, Y_ROW, dy_gap), keep, scale)
        store(dx_ptr, row, column, mask, ROW, dx)
    store_affine_partial(dweight_ptr, dweight, first_line, lane, HEADS, WIDTH)
    store_affine_partial(dbias_ptr, dbias, first_line, lane, HEADS, WIDTH)


def _call(kernel: Any, a: meta.Forward, streamed: tuple[Tensor, ...], *saved: Tensor) -> rows.Call:
    row = int(a.x.shape[-1])
    width = row // (a.heads or 1)
    threshold, scale = rows.dropout_arguments(a.seed, a.p)
    u_block = ("silu" if a.silu_u else "none") if a.concat_u else None
    run = 8 if width == row else math.gcd(width, 8)  # a head need not start on a whole octet
    blocks = 1 + a.concat_u + a.concat_x
    return rows.Call(
        kernel, a.x, a.x.numel() // width, width, (2, 7), streamed,
        (a.weight, a.bias, a.seed, a.row_ids, *saved), (threshold,), (scale, a.eps),
        (a.heads, u_block, a.concat_x, a.activation, run, row, row * blocks), a.heads,
        masks=0 if a.seed is None else blocks, held=() if a.heads else (a.weight, a.bias),
    )  # fmt: skip


def forward(a: meta.Forward, results: Results) -> None:
    rows.forward(_call(gated_forward, a, (a.x, a.u)), results)


def backward(a: meta.Backward, results: Results) -> None:
    rows.backward(_call(gated_backward, a, (a.x, a.u, a.dy), a.stats), results[:2], results[2:])
