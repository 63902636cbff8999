"""RMS norm by groups of columns, with a gate before or after it. A token of x is GROUPS rows to normalize."""

from typing import Any

import triton
import triton.language as tl

from ...meta import gated_rms as meta
from ...meta.common import Launch, columns_a_group
from ..common.activations import activate, activate_grad
from ..common.tile import load, load_parameter, rounded, store, tile_columns, tile_rows, trim
from ..runtime.overlap import let_next_kernel_start
from .shared.forward_loop import normalize_rows
from .shared.inputs import EPS, match_inputs, offset_numbers
from .shared.launch import Made, Pipelined, prepare_row_backward, prepare_row_forward, rounding_to
from .shared.partial_sums import store_partial_by_head
from .shared.standardize import gradient_sums, restandardize, standardize_grad
from .shared.wide import in_pass_order, own_chunk
from .tiling.rules import WIDEST
from .tiling.work import Work


@triton.jit
def load_groups(pointer, gap, row, column, mask, GROUPS: tl.constexpr, WIDTH: tl.constexpr):
    """The gap follows a token, and not each of its rows."""
    return load(pointer if gap is None else pointer + row // GROUPS * gap, row, column, mask, WIDTH)


@triton.jit
def load_group_weight(weight_ptr, weight_offset, row, column, GROUPS: tl.constexpr, WIDTH: tl.constexpr):
    return load_parameter(weight_ptr, row % GROUPS * WIDTH + column, column < WIDTH, 1.0, weight_offset)


@triton.jit
def read_x_and_gate(
    tile,
    x_ptr,
    x_gap,
    gate_ptr,
    gate_gap,
    GATE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    x = load_groups(x_ptr, x_gap, tile.row, tile.column, tile.mask, GROUPS, WIDTH)
    mask = tile.mask if GATE == "first" else tile.mask & tile.writes
    gate = load_groups(gate_ptr, gate_gap, tile.row, tile.column, mask, GROUPS, WIDTH)
    return x * activate(gate, ACTIVATION) if GATE == "first" else x, gate


@triton.jit
def write_gated(
    tile,
    xhat,
    gate,
    y_ptr,
    weight_ptr,
    weight_offset,
    GATE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROUND_TO: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    weight = load_group_weight(weight_ptr, weight_offset, tile.row, tile.column, GROUPS, WIDTH)
    y = rounded(xhat, ROUND_TO) * weight
    if GATE == "last":
        y *= activate(gate, ACTIVATION)
    store(y_ptr, tile.row, tile.column, tile.mask, WIDTH, y)


@triton.jit(do_not_specialize=["rows"])
def gated_rms_forward(
    x_ptr,
    gate_ptr,
    weight_ptr,
    y_ptr,
    stats_ptr,
    rows,
    x_gap,
    gate_gap,
    eps,
    weight_offset,
    GATE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROUND_TO: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """y = standardize(x·act(gate))·weight if GATE is "first", and standardize(x)·weight·act(gate) if not."""
    row = tile_rows(tl.program_id(0), ROWS)
    normalize_rows(
        READ=read_x_and_gate,
        read_arguments=(x_ptr, x_gap, gate_ptr, gate_gap, GATE, ACTIVATION, GROUPS, WIDTH),
        WRITE=write_gated,
        write_arguments=(y_ptr, weight_ptr, weight_offset, GATE, ACTIVATION, ROUND_TO, GROUPS, WIDTH),
        row=row,
        row_mask=row < rows,
        eps=eps,
        stats_ptr=stats_ptr,
        CENTER=False,
        WIDTH=WIDTH,
        BLOCK=BLOCK,
    )


@triton.jit(do_not_specialize=["rows"])
def gated_rms_backward(
    x_ptr,
    gate_ptr,
    dy_ptr,
    weight_ptr,
    stats_ptr,
    dx_ptr,
    dgate_ptr,
    dweight_ptr,
    sums_out_ptr,
    sums_in_ptr,
    rows,
    x_gap,
    gate_gap,
    dy_gap,
    weight_offset,
    GATE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROUND_TO: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REACH: tl.constexpr,
    STAGES: tl.constexpr,
    RELOAD: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """With dz = standardize_grad(dnormed·weight), and dweight = Σ dnormed·xhat:

    first:  dnormed = dy              dx = dz·act(gate)    dgate = dz·x·act′(gate)
    last:   dnormed = dy·act(gate)    dx = dz              dgate = dy·xhat·weight·act′(gate)
    """
    let_next_kernel_start(OVERLAP)
    column, first_rows = tile_columns(own_chunk(WIDTH, BLOCK), ROWS, BLOCK), tile_rows(tl.program_id(0), ROWS)
    weight = load_group_weight(weight_ptr, weight_offset, first_rows, column, GROUPS, WIDTH)
    dweight, tiles = tl.zeros((ROWS, BLOCK), tl.float32), tl.cdiv(rows, ROWS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        row = tile_rows(in_pass_order(tile, tiles, sums_out_ptr), ROWS)
        row_mask = row < rows
        mask = row_mask & (column < WIDTH)
        x = load_groups(x_ptr, x_gap, row, column, mask, GROUPS, WIDTH)
        gate = load_groups(gate_ptr, gate_gap, row, column, mask, GROUPS, WIDTH)
        dy = load_groups(dy_ptr, dy_gap, row, column, mask, GROUPS, WIDTH)
        if RELOAD:
            weight = load_group_weight(weight_ptr, weight_offset, first_rows, column, GROUPS, WIDTH)
        factor = activate(gate, ACTIVATION)
        xhat, rstd = restandardize(x * factor if GATE == "first" else x, row, row_mask, stats_ptr, False)
        weighted, dnormed = rounded(xhat, ROUND_TO), dy
        if GATE == "last":
            store(
                dgate_ptr, row, column, mask, WIDTH, activate_grad(dy * weight * weighted, gate, ACTIVATION)
            )
            dnormed *= factor
        dweight += dnormed * weighted
        dxhat, xhat = trim(dnormed * weight, column, REACH), trim(xhat, column, REACH)
        sums = gradient_sums(dxhat, xhat, row, row_mask, sums_out_ptr, sums_in_ptr, False, WIDTH)
        dx = standardize_grad(dxhat, xhat, rstd, sums, False, WIDTH)
        if GATE == "first":
            store(dgate_ptr, row, column, mask, WIDTH, dx * activate_grad(x, gate, ACTIVATION))
            dx *= factor
        store(dx_ptr, row, column, mask, WIDTH, dx)
    store_partial_by_head(dweight_ptr, dweight, GROUPS > 1, WIDTH)


def _groups(a: meta.Forward) -> int:
    return int(a.x.shape[-1] // columns_a_group(a.group_size, a.x.shape[-1]))


def _constants(a: meta.Forward) -> dict[str, Any]:
    return dict(
        GATE="none" if a.gate is None else "last" if a.norm_before_gate else "first",
        ACTIVATION=a.activation,
        ROUND_TO=rounding_to(a.x.dtype, wanted=a.round_before_weight),
        GROUPS=_groups(a),
    )


def _work(a: meta.Forward) -> Work:
    if a.gate is None:
        return Work.LEAN
    # The widest gated rows leave no registers for finding a group's weights.
    return Work.HEAVY if _groups(a) > 1 and a.group_size > WIDEST[Work.HEAVY].backward else Work.GATED


def prepare_forward(a: meta.Forward) -> Launch:
    inputs = match_inputs(gated_rms_forward, a, offset_numbers(a) | EPS)
    return prepare_row_forward(
        gated_rms_forward, inputs, meta.Results, work=_work(a), constants=_constants(a), heads=_groups(a)
    )


def prepare_backward(a: meta.Backward) -> Launch:
    return prepare_row_backward(
        gated_rms_backward,
        match_inputs(gated_rms_backward, a, offset_numbers(a)),
        a,
        gradients=dict(x=Made.STORED, gate=Made.STORED, weight=Made.SUMMED),
        work=_work(a),
        constants=_constants(a),
        pipelined=Pipelined(reloaded=(a.weight,)),
        heads=_groups(a) if _groups(a) > 1 else None,
    )
