"""Adaptive norms, alone or after a gated residual.

A modulator has a row for each row of x, or else it is SHARED: each group of `span` rows has one.
"""

import dataclasses
import math
from typing import Any

import torch
import triton
import triton.language as tl

from ...meta import modulated as meta
from ...meta.common import Launch
from ..common.tile import load, load_parameter, store, tile_columns, tile_rows, trim, widen
from ..runtime.overlap import let_next_kernel_start
from .shared.forward_loop import normalize_rows
from .shared.group_sums import groups_of_program, store_group_partial
from .shared.inputs import EPS, Numbers, match_inputs
from .shared.launch import Made, Pipelined, prepare_row_backward, prepare_row_forward
from .shared.partial_sums import store_partial
from .shared.standardize import gradient_sums, restandardize, standardize_grad
from .shared.wide import own_chunk
from .tiling.work import Work


@triton.jit
def load_modulator(pointer, gap, tile, group, SHARED: tl.constexpr, WIDTH: tl.constexpr):
    return load(pointer, group if SHARED else tile.row, tile.column, tile.mask, WIDTH, gap, SHARED)


@triton.jit
def read_gated_sum(
    tile,
    group,
    x_ptr,
    x_gap,
    residual_ptr,
    residual_gap,
    gate_ptr,
    gate_gap,
    total_ptr,
    SHARED_GATE: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Also writes the sum."""
    z = load(x_ptr, tile.row, tile.column, tile.mask, WIDTH, x_gap)
    if residual_ptr is not None:
        if gate_ptr is not None:
            z *= load_modulator(gate_ptr, gate_gap, tile, group, SHARED_GATE, WIDTH)
        z += load(residual_ptr, tile.row, tile.column, tile.mask, WIDTH, residual_gap)
        z = widen(z.to(total_ptr.dtype.element_ty))
        store(total_ptr, tile.row, tile.column, tile.mask & tile.writes, WIDTH, z)
    return z, tile.column < WIDTH


@triton.jit
def write_modulated(
    tile,
    xhat,
    in_row,
    group,
    out_ptr,
    scale_ptr,
    scale_gap,
    shift_ptr,
    shift_gap,
    weight_ptr,
    bias_ptr,
    SHARED_SCALE: tl.constexpr,
    SHARED_SHIFT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    out = xhat * load_parameter(weight_ptr, tile.column, in_row, 1.0)
    if bias_ptr is not None:
        out += load_parameter(bias_ptr, tile.column, in_row, 0.0)
    out *= 1.0 + load_modulator(scale_ptr, scale_gap, tile, group, SHARED_SCALE, WIDTH)
    out += load_modulator(shift_ptr, shift_gap, tile, group, SHARED_SHIFT, WIDTH)
    store(out_ptr, tile.row, tile.column, tile.mask, WIDTH, out)


@triton.jit(do_not_specialize=["rows", "span"])
def modulated_forward(
    x_ptr,
    residual_ptr,
    gate_ptr,
    scale_ptr,
    shift_ptr,
    weight_ptr,
    bias_ptr,
    out_ptr,
    total_ptr,
    stats_ptr,
    rows,
    span,
    x_gap,
    residual_gap,
    gate_gap,
    scale_gap,
    shift_gap,
    eps,
    SHARED_GATE: tl.constexpr,
    SHARED_SCALE: tl.constexpr,
    SHARED_SHIFT: tl.constexpr,
    CENTER: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """With xhat = standardize(total), or standardize(x) if there is no residual:

    total = residual + gate·x, rounded to its dtype
    out   = (xhat·weight + bias)·(1 + scale) + shift
    """
    row = tile_rows(tl.program_id(0), ROWS)
    group = row // tl.maximum(span, 1)
    normalize_rows(
        READ=read_gated_sum,
        read_arguments=(
            group,
            x_ptr,
            x_gap,
            residual_ptr,
            residual_gap,
            gate_ptr,
            gate_gap,
            total_ptr,
            SHARED_GATE,
            WIDTH,
        ),
        WRITE=write_modulated,
        write_arguments=(
            group,
            out_ptr,
            scale_ptr,
            scale_gap,
            shift_ptr,
            shift_gap,
            weight_ptr,
            bias_ptr,
            SHARED_SCALE,
            SHARED_SHIFT,
            WIDTH,
        ),
        row=row,
        row_mask=row < rows,
        eps=eps,
        stats_ptr=stats_ptr,
        CENTER=CENTER,
        WIDTH=WIDTH,
        BLOCK=BLOCK,
        READ_AS=x_ptr.dtype.element_ty if total_ptr is None else total_ptr.dtype.element_ty,
    )


@triton.jit
def keep_or_store(pointer, sums, terms, row, column, mask, SHARED: tl.constexpr, WIDTH: tl.constexpr):
    """A modulator's gradient. A shared one's terms are added to the sums, which this returns."""
    if SHARED:
        sums += terms
    else:
        store(pointer, row, column, mask, WIDTH, terms)
    return sums


@triton.jit(do_not_specialize=["rows", "groups", "span"])
def modulated_backward(
    x_ptr,
    total_ptr,
    dout_ptr,
    dtotal_ptr,
    gate_ptr,
    scale_ptr,
    weight_ptr,
    bias_ptr,
    stats_ptr,
    dx_ptr,
    dresidual_ptr,
    dgate_ptr,
    dscale_ptr,
    dshift_ptr,
    dweight_ptr,
    dbias_ptr,
    sums_out_ptr,
    sums_in_ptr,
    rows,
    groups,
    span,
    x_gap,
    total_gap,
    dout_gap,
    dtotal_gap,
    gate_gap,
    scale_gap,
    SHARED_GATE: tl.constexpr,
    SHARED_SCALE: tl.constexpr,
    SHARED_SHIFT: tl.constexpr,
    CENTER: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REACH: tl.constexpr,
    STAGES: tl.constexpr,
    RELOAD: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """With dnormed = dout·(1 + scale), and a shared modulator's gradient summed over each group:

    dresidual = standardize_grad(dnormed·weight) + dtotal
    dx        = dresidual·gate        dgate  = dresidual·x
    dscale    = dout·normed           dshift = dout
    dweight   = Σ dnormed·xhat        dbias  = Σ dnormed
    """
    let_next_kernel_start(OVERLAP)
    column = tile_columns(own_chunk(WIDTH, BLOCK), ROWS, BLOCK)
    in_row, zeros = column < WIDTH, tl.zeros((ROWS, BLOCK), tl.float32)
    weight = load_parameter(weight_ptr, column, in_row, 1.0)
    bias = load_parameter(bias_ptr, column, in_row, 0.0)
    dweight, dbias = zeros, zeros
    start, end, group_tiles = groups_of_program(groups, span, ROWS)
    for group in range(start // group_tiles, tl.cdiv(end, group_tiles)):
        gate, scale, dgate, dscale, dshift = zeros, zeros, zeros, zeros, zeros
        if SHARED_GATE:
            gate = load(gate_ptr, group, column, in_row, WIDTH, gate_gap)
        if SHARED_SCALE:
            scale = load(scale_ptr, group, column, in_row, WIDTH, scale_gap)
        before = group * group_tiles
        first, last = tl.maximum(start - before, 0), tl.minimum(end - before, group_tiles)
        for tile in tl.range(first, last, num_stages=STAGES):
            place = tile_rows(tile, ROWS)
            row, row_mask = group * span + place, place < span
            mask = row_mask & in_row
            x = load(x_ptr, row, column, mask, WIDTH, x_gap)
            z = x if total_ptr is None else load(total_ptr, row, column, mask, WIDTH, total_gap)
            dout = load(dout_ptr, row, column, mask, WIDTH, dout_gap)
            if RELOAD:
                weight = load_parameter(weight_ptr, column, in_row, 1.0)
                bias = load_parameter(bias_ptr, column, in_row, 0.0)
            if RELOAD or not SHARED_SCALE:
                scale = load(scale_ptr, group if SHARED_SCALE else row, column, mask, WIDTH, scale_gap)
            xhat, rstd = restandardize(z, row, row_mask, stats_ptr, CENTER)
            normed = xhat * weight if bias_ptr is None else xhat * weight + bias
            dscale = keep_or_store(dscale_ptr, dscale, dout * normed, row, column, mask, SHARED_SCALE, WIDTH)
            dshift = keep_or_store(dshift_ptr, dshift, dout, row, column, mask, SHARED_SHIFT, WIDTH)
            dnormed = dout * (1.0 + scale)
            dweight += dnormed * xhat
            dbias += dnormed
            dxhat, xhat = trim(dnormed * weight, column, REACH), trim(xhat, column, REACH)
            sums = gradient_sums(dxhat, xhat, row, row_mask, sums_out_ptr, sums_in_ptr, CENTER, WIDTH)
            dz = standardize_grad(dxhat, xhat, rstd, sums, CENTER, WIDTH)
            if dtotal_ptr is not None:
                dz += load(dtotal_ptr, row, column, mask, WIDTH, dtotal_gap)
            store(dresidual_ptr, row, column, mask, WIDTH, dz)
            if gate_ptr is not None:
                if RELOAD or not SHARED_GATE:
                    gate = load(gate_ptr, group if SHARED_GATE else row, column, mask, WIDTH, gate_gap)
                dgate = keep_or_store(dgate_ptr, dgate, dz * x, row, column, mask, SHARED_GATE, WIDTH)
                dz *= gate
            store(dx_ptr, row, column, mask, WIDTH, dz)
        if SHARED_GATE:
            store_group_partial(dgate_ptr, dgate, group, WIDTH)
        if SHARED_SCALE:
            store_group_partial(dscale_ptr, dscale, group, WIDTH)
        if SHARED_SHIFT:
            store_group_partial(dshift_ptr, dshift, group, WIDTH)
    store_partial(dweight_ptr, dweight, WIDTH)
    store_partial(dbias_ptr, dbias, WIDTH)


# How they arrive can depend on the batch's size, which must not change the order of a row's sums.
_NOT_TILED_FOR = meta.MODULATORS


def _normalized(a: meta.Forward) -> torch.Tensor:
    return a.total if isinstance(a, meta.Backward) and a.total is not None else a.x


def _shared(a: meta.Forward) -> dict[str, torch.Tensor]:
    return {
        name: tensor for name, tensor in meta.modulators(a).items() if tensor.dim() < _normalized(a).dim()
    }


def _sizes(a: meta.Forward) -> Numbers:
    """Without a shared modulator, all rows are one group."""
    depth = max((tensor.dim() - 1 for tensor in _shared(a).values()), default=0)
    return dict(
        span=lambda a: math.prod(_normalized(a).shape[depth:-1]),
        groups=lambda a: math.prod(_normalized(a).shape[:depth]),
    )


def _constants(a: meta.Forward) -> dict[str, Any]:
    return {f"SHARED_{name.upper()}": name in _shared(a) for name in meta.MODULATORS} | dict(CENTER=a.center)


def _work(a: meta.Forward) -> Work:
    if a.weight is not None or a.bias is not None:
        return Work.HEAVY
    return Work.RESIDUAL if a.gate is None else Work.BRANCH


def prepare_forward(a: meta.Forward) -> Launch:
    inputs = match_inputs(modulated_forward, a, dict(EPS, span=_sizes(a)["span"]), cached=_NOT_TILED_FOR)
    return prepare_row_forward(
        modulated_forward, inputs, meta.Results, work=_work(a), constants=_constants(a)
    )


def prepare_backward(a: meta.Backward) -> Launch:
    x: Any = a.x if a.total is None or a.needs.gate else None  # otherwise it is not read
    read, shared = dataclasses.replace(a, x=x), _shared(a)
    of_modulators = {
        name: Made.SUMMED_BY_GROUP if name in shared else Made.STORED for name in meta.MODULATORS
    }
    return prepare_row_backward(
        modulated_backward,
        match_inputs(
            modulated_backward, read, _sizes(a), cached=_NOT_TILED_FOR, unread=("residual", "shift")
        ),
        a,
        gradients=dict(
            x=Made.STORED, residual=Made.STORED, **of_modulators, weight=Made.SUMMED, bias=Made.SUMMED
        ),
        work=_work(a),
        constants=_constants(a),
        pipelined=Pipelined(
            reloaded=(a.weight, a.bias, shared.get("gate"), shared.get("scale")),
            tables=[m for name, m in meta.modulators(a).items() if name != "shift" and name not in shared],
        ),
    )
