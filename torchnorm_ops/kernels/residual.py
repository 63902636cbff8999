"""Dropout, add, norm: the basic, subset and parallel forms. A line is a row of the residual stream."""

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..meta.common import Results
from ..meta.residual import Backward, Forward
from . import rows
from .dropout import drop, keep_mask, load_seed, logical_rows
from .partials import let_next_kernel_start
from .tile import (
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
)
from .wide import forward_steps, in_order, own_chunk, visit


@triton.jit
def compacted(index, rows):
    """The row that a subset's 1-based entry names, and whether there is one. Bad entries name none."""
    return index.to(tl.int64) - 1, (index > 0) & (index <= rows)


@triton.jit
def row_factor(rowscale_ptr, row, live, constant):
    factor = load_parameter(rowscale_ptr, row, live, 1.0)
    if constant is not None:
        factor *= tl.cast(constant, tl.float32)
    return factor


@triton.jit(do_not_specialize=["lines", "x0_rows", "out_rows", "threshold"])
def residual_forward(
    x0_ptr, x1_ptr, residual_ptr,
    weight_ptr, weight1_ptr, layerscale_ptr, rowscale_ptr, x0_subset_ptr, out_subset_ptr, seed_ptr,
    row_ids_ptr, bias_ptr, bias1_ptr,
    out_ptr, out1_ptr, total_ptr, mask0_ptr, mask1_ptr, stats_ptr,
    lines, x0_gap, x1_gap, residual_gap, x0_rows, out_rows, threshold,
    scale, eps, rowscale_const, weight_offset,
    CENTER: tl.constexpr, WIDTH: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tile_lines(tl.program_id(0), LINES)
    live, moments = row < lines, no_moments(row, WIDTH, BLOCK)
    x0_row, has_x0, out_row, has_out = row, live, row, live
    if x0_subset_ptr is not None:
        x0_row, has_x0 = compacted(tl.load(x0_subset_ptr + row, live, other=0), x0_rows)
        out_row, has_out = compacted(tl.load(out_subset_ptr + row, live, other=0), out_rows)
    seed, mask_row = load_seed(seed_ptr), logical_rows(row_ids_ptr, x0_row, live)

    for step in range(forward_steps(WIDTH, BLOCK)):
        first, measures, writes = visit(step, WIDTH, BLOCK)
        lane = tile_lanes(first, LINES, BLOCK)
        in_row = lane < WIDTH
        mask = live & in_row
        total = load(x0_ptr, x0_row, lane, has_x0 & in_row, WIDTH, x0_gap)
        x1 = load(x1_ptr, row, lane, mask, WIDTH, x1_gap)
        residual = load(residual_ptr, row, lane, mask, WIDTH, residual_gap)
        keep = keep_mask(seed, mask_row, first, threshold, 0, BLOCK)
        store(mask0_ptr, x0_row, lane, has_x0 & in_row & writes, WIDTH, keep)
        total = drop(total * row_factor(rowscale_ptr, row, live, rowscale_const), keep, scale)
        total *= load_parameter(layerscale_ptr, lane, in_row, 1.0)
        if x1_ptr is not None:
            keep = keep_mask(seed, mask_row, first, threshold, 1, BLOCK)
            store(mask1_ptr, row, lane, mask & writes, WIDTH, keep)
            total += drop(x1, keep, scale)
        total += residual
        store(total_ptr, row, lane, mask & writes, WIDTH, total)
        if measures:
            moments = measure(total, first, moments, CENTER, WIDTH)
        if writes:
            xhat = standardize(total, row, live, moments, eps, stats_ptr, CENTER, WIDTH)
            weight = load_parameter(weight_ptr, lane, in_row, 1.0, weight_offset)
            out = xhat * weight + load_parameter(bias_ptr, lane, in_row, 0.0)
            store(out_ptr, out_row, lane, has_out & in_row, WIDTH, out)
            weight1 = load_parameter(weight1_ptr, lane, in_row, 1.0, weight_offset)
            out1 = xhat * weight1 + load_parameter(bias1_ptr, lane, in_row, 0.0)
            store(out1_ptr, row, lane, mask, WIDTH, out1)


@triton.jit(do_not_specialize=["lines", "x0_rows", "out_rows", "threshold"])
def residual_backward(
    x0_ptr, x1_ptr, residual_ptr, total_ptr, dout_ptr, dout1_ptr, dtotal_ptr,
    weight_ptr, weight1_ptr, layerscale_ptr, rowscale_ptr, x0_subset_ptr, out_subset_ptr, seed_ptr,
    row_ids_ptr, stats_ptr,
    dx0_ptr, dx1_ptr, dresidual_ptr, dweight_ptr, dbias_ptr, dweight1_ptr, dbias1_ptr, dlayerscale_ptr,
    survey_out, survey_in,
    lines, x0_gap, x1_gap, residual_gap, total_gap, dout_gap, dout1_gap, dtotal_gap, x0_rows, out_rows,
    threshold, scale, eps, rowscale_const, weight_offset,
    CENTER: tl.constexpr, WIDTH: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    RELOAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    let_next_kernel_start(OVERLAP)
    first = own_chunk(WIDTH, BLOCK)
    lane = tile_lanes(first, LINES, BLOCK)
    in_row, seed = lane < WIDTH, load_seed(seed_ptr)
    weight = load_parameter(weight_ptr, lane, in_row, 1.0, weight_offset)
    weight1 = load_parameter(weight1_ptr, lane, in_row, 1.0, weight_offset)
    layerscale = load_parameter(layerscale_ptr, lane, in_row, 1.0)
    zeros = tl.zeros((LINES, BLOCK), tl.float32)
    dweight, dbias, dweight1, dbias1, dlayerscale = zeros, zeros, zeros, zeros, zeros
    tiles = tl.cdiv(lines, LINES)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        row = tile_lines(in_order(tile, tiles, survey_out), LINES)
        live = row < lines
        mask = live & in_row
        x0_row, has_x0, out_row, has_out = row, live, row, live
        if x0_subset_ptr is not None:
            x0_row, has_x0 = compacted(tl.load(x0_subset_ptr + row, live, other=0), x0_rows)
            out_row, has_out = compacted(tl.load(out_subset_ptr + row, live, other=0), out_rows)
        mask_row = logical_rows(row_ids_ptr, x0_row, live)
        keep0 = keep_mask(seed, mask_row, first, threshold, 0, BLOCK)
        keep1 = keep_mask(seed, mask_row, first, threshold, 1, BLOCK)
        factor = row_factor(rowscale_ptr, row, live, rowscale_const)
        branch = drop(load(x0_ptr, x0_row, lane, has_x0 & in_row, WIDTH, x0_gap) * factor, keep0, scale)
        if total_ptr is not None:
            total = load(total_ptr, row, lane, has_out & in_row, WIDTH, total_gap)
        else:
            total = branch * layerscale
            if x1_ptr is not None:
                total += drop(load(x1_ptr, row, lane, mask, WIDTH, x1_gap), keep1, scale)
            total += load(residual_ptr, row, lane, mask, WIDTH, residual_gap)
            if out_subset_ptr is not None:
                total = tl.where(has_out, total, 0.0)
        xhat, rstd = restandardize(total, row, has_out, stats_ptr, CENTER)

        if RELOAD:
            weight = load_parameter(weight_ptr, lane, in_row, 1.0, weight_offset)
            weight1 = load_parameter(weight1_ptr, lane, in_row, 1.0, weight_offset)
        dout = load(dout_ptr, out_row, lane, has_out & in_row, WIDTH, dout_gap)
        dweight += dout * xhat
        dbias += dout
        dxhat = dout * weight
        if dout1_ptr is not None:
            dout1 = load(dout1_ptr, row, lane, mask, WIDTH, dout1_gap)
            dweight1 += dout1 * xhat
            dbias1 += dout1
            dxhat += dout1 * weight1
        dtotal = standardize_grad(dxhat, xhat, rstd, row, live, lane, survey_out, survey_in, CENTER, WIDTH)
        dtotal += load(dtotal_ptr, row, lane, mask, WIDTH, dtotal_gap)
        store(dresidual_ptr, row, lane, mask, WIDTH, dtotal)
        store(dx1_ptr, row, lane, mask, WIDTH, drop(dtotal, keep1, scale))
        dlayerscale += tl.where(has_x0, dtotal * branch, 0.0)
        store(dx0_ptr, x0_row, lane, has_x0 & in_row, WIDTH, drop(dtotal * layerscale, keep0, scale) * factor)
    store_partial(dweight_ptr, dweight, WIDTH)
    store_partial(dbias_ptr, dbias, WIDTH)
    store_partial(dweight1_ptr, dweight1, WIDTH)
    store_partial(dbias1_ptr, dbias1, WIDTH)
    store_partial(dlayerscale_ptr, dlayerscale, WIDTH)


def _call(
    kernel: Any, a: Forward, x0_shape: Sequence[int], streamed: Results, *last: Tensor | None
) -> rows.Call:
    x0_rows, width = math.prod(x0_shape[:-1]), int(x0_shape[-1])
    threshold, scale = rows.dropout_arguments(a.seed, a.p)
    small = (a.weight, a.weight1, a.layerscale, a.rowscale, a.x0_subset, a.out_subset, a.seed, a.row_ids)
    subset = a.x0_subset
    lines = x0_rows if subset is None else subset.shape[0]
    arrays = (1, 5 + 4 * (a.weight1 is not None) + 3 * (a.layerscale is not None))
    return rows.Call(
        kernel, a.x0, lines, width, arrays, streamed, (*small, *last),
        (None, None, threshold) if subset is None else (x0_rows, a.out_numrows, threshold),
        (scale, a.eps, None if subset is None else a.rowscale_const, a.weight_offset or None), (a.center,),
        masks=0 if a.seed is None else 1 + (a.x1 is not None),
        indirect=subset is not None, held=(a.weight, a.weight1),
    )  # fmt: skip


def forward(a: Forward, results: Results) -> None:
    rows.forward(_call(residual_forward, a, a.x0.shape, (a.x0, a.x1, a.residual), a.bias, a.bias1), results)


def backward(a: Backward, results: Results) -> None:
    x0 = a.x0 if a.total is None or a.needs[7] else None
    streamed = (x0, a.x1, a.residual, a.total, a.dout, a.dout1, a.dtotal)
    rows.backward(_call(residual_backward, a, a.x0_shape, streamed, a.stats), results[:3], results[3:])
