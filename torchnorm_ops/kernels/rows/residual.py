"""Dropout, add, norm: the basic, subset and parallel forms. A row is one of the residual stream."""

import dataclasses
import functools
import math
from operator import attrgetter
from typing import Any

import triton
import triton.language as tl

from ...meta import residual as meta
from ...meta.common import Launch
from ..common.tile import load, load_parameter, rounded, store, tile_columns, tile_rows, trim
from ..runtime.device import device_of
from ..runtime.overlap import let_next_kernel_start
from .residual_subsets import check_subsets, with_namers
from .shared.dropout import drop, keep_mask, load_seed, logical_rows
from .shared.forward_loop import normalize_rows
from .shared.inputs import EPS, Numbers, dropout_numbers, match_inputs, offset_numbers
from .shared.launch import Made, Pipelined, prepare_row_backward, prepare_row_forward, rounding_to
from .shared.partial_sums import store_partial
from .shared.standardize import gradient_sums, restandardize, standardize_grad
from .shared.wide import in_pass_order, own_chunk
from .tiling.work import Work

X0_STREAM = tl.constexpr(meta.X0_STREAM)
X1_STREAM = tl.constexpr(meta.X1_STREAM)


@triton.jit
def compacted(index, rows):
    """The row that a subset's 1-based entry names, and whether there is one. Bad entries name none."""
    return index.to(tl.int64) - 1, (index > 0) & (index <= rows)


@triton.jit
def row_factor(rowscale_ptr, row, row_mask, constant):
    factor = load_parameter(rowscale_ptr, row, row_mask, 1.0)
    if constant is not None:
        factor *= tl.cast(constant, tl.float32)
    return factor


@triton.jit
def read_total(
    tile,
    x0_row,
    has_x0,
    x0_ptr,
    x0_gap,
    x1_ptr,
    x1_gap,
    residual_ptr,
    residual_gap,
    rowscale_ptr,
    rowscale_const,
    layerscale_ptr,
    total_ptr,
    mask0_ptr,
    mask1_ptr,
    seed,
    mask_row,
    threshold,
    scale,
    ROUND_SUM_TO: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Also writes the total and the masks."""
    row, column, in_row = tile.row, tile.column, tile.column < WIDTH
    total = load(x0_ptr, x0_row, column, has_x0 & in_row, WIDTH, x0_gap)
    x1 = load(x1_ptr, row, column, tile.mask, WIDTH, x1_gap)
    residual = load(residual_ptr, row, column, tile.mask, WIDTH, residual_gap)
    keep = keep_mask(seed, mask_row, tile.first, threshold, X0_STREAM, column.shape[1])
    store(mask0_ptr, x0_row, column, has_x0 & in_row & tile.writes, WIDTH, keep)
    total = drop(total * row_factor(rowscale_ptr, row, tile.row_mask, rowscale_const), keep, scale)
    total *= load_parameter(layerscale_ptr, column, in_row, 1.0)
    if x1_ptr is not None:
        keep = keep_mask(seed, mask_row, tile.first, threshold, X1_STREAM, column.shape[1])
        store(mask1_ptr, row, column, tile.mask & tile.writes, WIDTH, keep)
        total += drop(x1, keep, scale)
    total += residual
    store(total_ptr, row, column, tile.mask & tile.writes, WIDTH, total)
    return rounded(total, ROUND_SUM_TO), in_row


@triton.jit
def write_outs(
    tile,
    xhat,
    in_row,
    out_row,
    has_out,
    out_ptr,
    weight_ptr,
    bias_ptr,
    out1_ptr,
    weight1_ptr,
    bias1_ptr,
    weight_offset,
    ROUND_TO: tl.constexpr,
    WIDTH: tl.constexpr,
):
    xhat = rounded(xhat, ROUND_TO)
    weight = load_parameter(weight_ptr, tile.column, in_row, 1.0, weight_offset)
    out = xhat * weight + load_parameter(bias_ptr, tile.column, in_row, 0.0)
    store(out_ptr, out_row, tile.column, has_out & in_row, WIDTH, out)
    weight1 = load_parameter(weight1_ptr, tile.column, in_row, 1.0, weight_offset)
    out1 = xhat * weight1 + load_parameter(bias1_ptr, tile.column, in_row, 0.0)
    store(out1_ptr, tile.row, tile.column, tile.mask, WIDTH, out1)


@triton.jit(do_not_specialize=["rows", "x0_rows", "out_rows", "threshold"])
def residual_forward(
    x0_ptr,
    x1_ptr,
    residual_ptr,
    weight_ptr,
    weight1_ptr,
    layerscale_ptr,
    rowscale_ptr,
    x0_subset_ptr,
    out_subset_ptr,
    seed_ptr,
    row_ids_ptr,
    bias_ptr,
    bias1_ptr,
    out_ptr,
    out1_ptr,
    total_ptr,
    mask0_ptr,
    mask1_ptr,
    stats_ptr,
    namers_ptr,
    rows,
    x0_gap,
    x1_gap,
    residual_gap,
    x0_rows,
    out_rows,
    threshold,
    scale,
    eps,
    rowscale_const,
    weight_offset,
    armed,
    CENTER: tl.constexpr,
    ROUND_SUM_TO: tl.constexpr,
    ROUND_TO: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """With xhat = standardize(total), and the rows of x0 and out named by the subsets if there are any:

    total = drop(x0·rowscale)·layerscale + drop(x1) + residual
    out   = xhat·(weight + weight_offset) + bias, and likewise out1
    """
    row = tile_rows(tl.program_id(0), ROWS)
    row_mask = row < rows
    x0_row, has_x0, out_row, has_out = row, row_mask, row, row_mask
    if x0_subset_ptr is not None:
        check_subsets(x0_subset_ptr, out_subset_ptr, namers_ptr, rows, x0_rows, out_rows, ROWS, armed)
        x0_row, has_x0 = compacted(tl.load(x0_subset_ptr + row, row_mask, other=0), x0_rows)
        out_row, has_out = compacted(tl.load(out_subset_ptr + row, row_mask, other=0), out_rows)
    seed, mask_row = load_seed(seed_ptr), logical_rows(row_ids_ptr, x0_row, row_mask)
    normalize_rows(
        READ=read_total,
        read_arguments=(
            x0_row,
            has_x0,
            x0_ptr,
            x0_gap,
            x1_ptr,
            x1_gap,
            residual_ptr,
            residual_gap,
            rowscale_ptr,
            rowscale_const,
            layerscale_ptr,
            total_ptr,
            mask0_ptr,
            mask1_ptr,
            seed,
            mask_row,
            threshold,
            scale,
            ROUND_SUM_TO,
            WIDTH,
        ),
        WRITE=write_outs,
        write_arguments=(
            out_row,
            has_out,
            out_ptr,
            weight_ptr,
            bias_ptr,
            out1_ptr,
            weight1_ptr,
            bias1_ptr,
            weight_offset,
            ROUND_TO,
            WIDTH,
        ),
        row=row,
        row_mask=row_mask,
        eps=eps,
        stats_ptr=stats_ptr,
        CENTER=CENTER,
        WIDTH=WIDTH,
        BLOCK=BLOCK,
        SAVED_AS=tl.float32 if total_ptr is None or ROUND_SUM_TO is not None else total_ptr.dtype.element_ty,
    )


@triton.jit(do_not_specialize=["rows", "x0_rows", "out_rows", "threshold"])
def residual_backward(
    x0_ptr,
    x1_ptr,
    residual_ptr,
    total_ptr,
    dout_ptr,
    dout1_ptr,
    dtotal_ptr,
    weight_ptr,
    weight1_ptr,
    layerscale_ptr,
    rowscale_ptr,
    x0_subset_ptr,
    out_subset_ptr,
    seed_ptr,
    row_ids_ptr,
    stats_ptr,
    dx0_ptr,
    dx1_ptr,
    dresidual_ptr,
    dweight_ptr,
    dbias_ptr,
    dweight1_ptr,
    dbias1_ptr,
    dlayerscale_ptr,
    drowscale_ptr,
    sums_out_ptr,
    sums_in_ptr,
    rows,
    x0_gap,
    x1_gap,
    residual_gap,
    total_gap,
    dout_gap,
    dout1_gap,
    dtotal_gap,
    x0_rows,
    out_rows,
    threshold,
    scale,
    rowscale_const,
    weight_offset,
    CENTER: tl.constexpr,
    ROUND_SUM_TO: tl.constexpr,
    ROUND_TO: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REACH: tl.constexpr,
    STAGES: tl.constexpr,
    RELOAD: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Reads the total if it was saved, and otherwise adds it up again.

    dresidual   = standardize_grad(dout·weight + dout1·weight1) + dtotal
    dx0         = drop(dresidual·layerscale)·rowscale        dx1 = drop(dresidual)
    dweight     = Σ dout·xhat        dbias = Σ dout, and likewise dweight1 and dbias1
    dlayerscale = Σ dresidual·drop(x0·rowscale)
    drowscale   = Σ drop(dresidual·layerscale)·x0, along the row
    """
    let_next_kernel_start(OVERLAP)
    first = own_chunk(WIDTH, BLOCK)
    column = tile_columns(first, ROWS, BLOCK)
    in_row, seed = column < WIDTH, load_seed(seed_ptr)
    weight = load_parameter(weight_ptr, column, in_row, 1.0, weight_offset)
    weight1 = load_parameter(weight1_ptr, column, in_row, 1.0, weight_offset)
    layerscale = load_parameter(layerscale_ptr, column, in_row, 1.0)
    zeros = tl.zeros((ROWS, BLOCK), tl.float32)
    dweight, dbias, dweight1, dbias1, dlayerscale = zeros, zeros, zeros, zeros, zeros
    tiles = tl.cdiv(rows, ROWS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        row = tile_rows(in_pass_order(tile, tiles, sums_out_ptr), ROWS)
        row_mask = row < rows
        mask = row_mask & in_row
        x0_row, has_x0, out_row, has_out = row, row_mask, row, row_mask
        if x0_subset_ptr is not None:
            x0_row, has_x0 = compacted(tl.load(x0_subset_ptr + row, row_mask, other=0), x0_rows)
            out_row, has_out = compacted(tl.load(out_subset_ptr + row, row_mask, other=0), out_rows)
        mask_row = logical_rows(row_ids_ptr, x0_row, row_mask)
        keep0 = keep_mask(seed, mask_row, first, threshold, X0_STREAM, BLOCK)
        keep1 = keep_mask(seed, mask_row, first, threshold, X1_STREAM, BLOCK)
        factor = row_factor(rowscale_ptr, row, row_mask, rowscale_const)
        x0 = load(x0_ptr, x0_row, column, has_x0 & in_row, WIDTH, x0_gap)
        branch = drop(x0 * factor, keep0, scale)
        if total_ptr is not None:
            total = load(total_ptr, row, column, has_out & in_row, WIDTH, total_gap)
        else:
            total = branch * layerscale
            if x1_ptr is not None:
                total += drop(load(x1_ptr, row, column, mask, WIDTH, x1_gap), keep1, scale)
            total = rounded(total + load(residual_ptr, row, column, mask, WIDTH, residual_gap), ROUND_SUM_TO)
            if out_subset_ptr is not None:
                total = tl.where(has_out, total, 0.0)
        xhat, rstd = restandardize(total, row, has_out, stats_ptr, CENTER)
        weighted = rounded(xhat, ROUND_TO)

        if RELOAD:
            weight = load_parameter(weight_ptr, column, in_row, 1.0, weight_offset)
            weight1 = load_parameter(weight1_ptr, column, in_row, 1.0, weight_offset)
        dout = load(dout_ptr, out_row, column, has_out & in_row, WIDTH, dout_gap)
        dweight += dout * weighted
        dbias += dout
        dxhat = dout * weight
        if dout1_ptr is not None:
            dout1 = load(dout1_ptr, row, column, mask, WIDTH, dout1_gap)
            dweight1 += dout1 * weighted
            dbias1 += dout1
            dxhat += dout1 * weight1
        dxhat, xhat = trim(dxhat, column, REACH), trim(xhat, column, REACH)
        sums = gradient_sums(dxhat, xhat, row, row_mask, sums_out_ptr, sums_in_ptr, CENTER, WIDTH)
        dtotal = standardize_grad(dxhat, xhat, rstd, sums, CENTER, WIDTH)
        dtotal += load(dtotal_ptr, row, column, mask, WIDTH, dtotal_gap)
        store(dresidual_ptr, row, column, mask, WIDTH, dtotal)
        store(dx1_ptr, row, column, mask, WIDTH, drop(dtotal, keep1, scale))
        dlayerscale += tl.where(has_x0, dtotal * branch, 0.0)
        dscaled = drop(dtotal * layerscale, keep0, scale)
        store(dx0_ptr, x0_row, column, has_x0 & in_row, WIDTH, dscaled * factor)
        if drowscale_ptr is not None:
            drowscale = tl.sum(tl.where(mask, dscaled * x0, 0.0), 1, keep_dims=True)
            tl.store(drowscale_ptr + row * tl.num_programs(1) + tl.program_id(1), drowscale, row_mask)
    store_partial(dweight_ptr, dweight, WIDTH)
    store_partial(dbias_ptr, dbias, WIDTH)
    store_partial(dweight1_ptr, dweight1, WIDTH)
    store_partial(dbias1_ptr, dbias1, WIDTH)
    store_partial(dlayerscale_ptr, dlayerscale, WIDTH)


def _work(a: meta.Forward) -> Work:
    if a.x1 is not None or a.weight1 is not None or a.layerscale is not None:
        return Work.HEAVY
    if a.x0_subset is not None:
        return Work.SUBSET
    return Work.LEAN if a.bias is None and a.seed is None else Work.RESIDUAL


def _constants(a: meta.Forward) -> dict[str, Any]:
    return dict(
        CENTER=a.center,
        ROUND_SUM_TO=rounding_to(meta.total_dtype(a), wanted=a.round_sum),
        ROUND_TO=rounding_to(a.x0.dtype, wanted=a.round_before_weight),
    )


_OF_SUBSETS: Numbers = dict(
    x0_rows=lambda a: math.prod(a.x0_shape[:-1]),
    out_rows=attrgetter("out_numrows"),
    rowscale_const=attrgetter("rowscale_const"),
)


def _numbers(a: meta.Forward) -> Numbers:
    of_subsets = dict.fromkeys(_OF_SUBSETS) if a.x0_subset is None else _OF_SUBSETS
    return dropout_numbers(a) | offset_numbers(a) | of_subsets


def prepare_forward(a: meta.Forward) -> Launch:
    inputs = match_inputs(residual_forward, a, _numbers(a) | EPS)
    prepare = functools.partial(prepare_row_forward, residual_forward, inputs, meta.Results, work=_work(a))
    if a.x0_subset is None:
        return prepare(constants=dict(_constants(a), namers_ptr=None, armed=None))
    return with_namers(
        prepare(constants=_constants(a), scratch=("namers_ptr",), asserts=True), device_of(a.x0)
    )


def prepare_backward(a: meta.Backward) -> Launch:
    reads_x0 = a.total is None or a.needs.layerscale or a.needs.rowscale
    x0: Any = a.x0 if reads_x0 else None
    return prepare_row_backward(
        residual_backward,
        match_inputs(residual_backward, dataclasses.replace(a, x0=x0), _numbers(a), unread=("bias", "bias1")),
        a,
        gradients=dict(
            dict.fromkeys(("x0", "x1", "residual"), Made.STORED),
            **dict.fromkeys(("weight", "bias", "weight1", "bias1", "layerscale"), Made.SUMMED),
            rowscale=Made.SUMMED_BY_ROW,
        ),
        work=_work(a),
        constants=_constants(a),
        pipelined=Pipelined(reloaded=(a.weight, a.weight1)),
    )
