"""A residual add and a norm, whose result is quantized to float8.

One kernel does it all if a tile holds whole groups: the row, or groups whose size is a power of two.
Otherwise it stores y, and a second kernel quantizes that.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...meta.common import Empty, Launch, columns_a_group, empty_stats
from ...meta.float8 import Forward, Results
from ..common.tile import load, load_parameter, rounded, store, tile_columns, tile_rows, trim
from ..runtime.device import device_of
from ..runtime.launcher import Launcher, ceil_div, clamp
from .quantize import magnitude_bits, scale_of, scaled_down, store_float8
from .shared.forward_loop import normalize_rows
from .shared.inputs import EPS, match_inputs, offset_numbers
from .shared.launch import prepare_row_forward, rounding_to
from .tiling import rules
from .tiling.work import Work, traffic_of

_GROUPS_TILE, _GROUPS_WARPS = 2048, 4


@triton.jit
def read_sum(
    tile, x_ptr, x_gap, residual_ptr, residual_gap, total_ptr, ROUND_TO: tl.constexpr, WIDTH: tl.constexpr
):
    """Also writes the sum."""
    z = load(x_ptr, tile.row, tile.column, tile.mask, WIDTH, x_gap)
    if residual_ptr is not None:
        z += load(residual_ptr, tile.row, tile.column, tile.mask, WIDTH, residual_gap)
        store(total_ptr, tile.row, tile.column, tile.mask & tile.writes, WIDTH, z)
        z = rounded(z, ROUND_TO)
    return z, tile.column < WIDTH


@triton.jit
def write_quantized(
    tile,
    xhat,
    in_row,
    weight_ptr,
    bias_ptr,
    weight_offset,
    y_ptr,
    q_ptr,
    scale_ptr,
    rows,
    POWER_OF_TWO: tl.constexpr,
    ROUND_TO: tl.constexpr,
    NATIVE: tl.constexpr,
    VECTOR: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
):
    y = xhat * load_parameter(weight_ptr, tile.column, in_row, 1.0, weight_offset)
    if bias_ptr is not None:  # adding 0 would drop the sign of a zero
        y += load_parameter(bias_ptr, tile.column, in_row, 0.0)
    store(y_ptr, tile.row, tile.column, tile.mask, WIDTH, y)
    if q_ptr is not None:
        ROWS: tl.constexpr = y.shape[0]
        BLOCK: tl.constexpr = y.shape[1]
        SPAN: tl.constexpr = BLOCK if GROUP == WIDTH else GROUP
        groups = trim(rounded(y, ROUND_TO), tile.column, WIDTH).reshape(ROWS, BLOCK // SPAN, SPAN)
        scale = scale_of(tl.max(magnitude_bits(groups), 2), POWER_OF_TWO)
        q = scaled_down(groups, scale[:, :, None]).reshape(ROWS, BLOCK)
        store_float8(q_ptr, tile.row, tile.column, tile.mask, WIDTH, q, NATIVE, VECTOR)
        group = tile_columns(tile.first // SPAN, ROWS, BLOCK // SPAN)
        tl.store(
            scale_ptr + group.to(tl.int64) * rows + tile.row, scale, tile.row_mask & (group < WIDTH // GROUP)
        )


@triton.jit(do_not_specialize=["rows"])
def float8_forward(
    x_ptr,
    residual_ptr,
    weight_ptr,
    bias_ptr,
    q_ptr,
    scale_ptr,
    total_ptr,
    y_ptr,
    stats_ptr,
    rows,
    x_gap,
    residual_gap,
    eps,
    weight_offset,
    CENTER: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ROUND_SUM_TO: tl.constexpr,
    ROUND_TO: tl.constexpr,
    NATIVE: tl.constexpr,
    VECTOR: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """y = xhat·weight + bias. It stores either y, or q = y / scale and the scales."""
    row = tile_rows(tl.program_id(0), ROWS)
    normalize_rows(
        READ=read_sum,
        read_arguments=(x_ptr, x_gap, residual_ptr, residual_gap, total_ptr, ROUND_SUM_TO, WIDTH),
        WRITE=write_quantized,
        write_arguments=(
            weight_ptr,
            bias_ptr,
            weight_offset,
            y_ptr,
            q_ptr,
            scale_ptr,
            rows,
            POWER_OF_TWO,
            ROUND_TO,
            NATIVE,
            VECTOR,
            GROUP,
            WIDTH,
        ),
        row=row,
        row_mask=row < rows,
        eps=eps,
        stats_ptr=stats_ptr,
        CENTER=CENTER,
        WIDTH=WIDTH,
        BLOCK=BLOCK,
        READ_AS=x_ptr.dtype.element_ty if residual_ptr is None else residual_ptr.dtype.element_ty,
    )


@triton.jit(do_not_specialize=["rows"])
def quantize_groups(
    y_ptr,
    q_ptr,
    scale_ptr,
    rows,
    POWER_OF_TWO: tl.constexpr,
    NATIVE: tl.constexpr,
    VECTOR: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """q = y / scale. Each row of the tile is a group, which it reads twice, in chunks of BLOCK columns."""
    GROUPS_A_ROW: tl.constexpr = WIDTH // GROUP
    group = tile_rows(tl.program_id(0), GROUPS)
    row = group // GROUPS_A_ROW
    largest = tl.zeros((GROUPS, BLOCK), tl.int32)
    for first in range(0, GROUP, BLOCK):
        column = tile_columns(first, GROUPS, BLOCK)
        y = load(y_ptr, group, column, (row < rows) & (column < GROUP), GROUP)
        largest = tl.maximum(largest, magnitude_bits(y))
    scale = scale_of(tl.max(largest, 1, keep_dims=True), POWER_OF_TWO)
    tl.store(scale_ptr + group % GROUPS_A_ROW * rows + row, scale, row < rows)
    for first in range(0, GROUP, BLOCK):
        column = tile_columns(first, GROUPS, BLOCK)
        mask = (row < rows) & (column < GROUP)
        q = scaled_down(load(y_ptr, group, column, mask, GROUP), scale)
        store_float8(q_ptr, group, column, mask, GROUP, q, NATIVE, VECTOR)


class _Written(NamedTuple):
    """By `float8_forward`."""

    q: Tensor | None
    scale: Tensor | None
    total: Tensor | None
    y: Tensor | None
    stats: Tensor


def is_traceable(a: Forward) -> bool:
    """Inductor may copy a view that a kernel writes to, with a kernel of its own that needs float8."""
    return not device_of(a.x).before_ada


def prepare_forward(a: Forward) -> Launch:
    device, width = device_of(a.x), int(a.x.shape[-1])
    group = columns_a_group(a.group_size, width)
    shared = dict(
        POWER_OF_TWO=a.power_of_two,
        NATIVE=device.rounds_to_float8,
        VECTOR=16 // a.x.element_size(),
        GROUP=group,
    )
    inputs = match_inputs(float8_forward, a, offset_numbers(a) | EPS)
    constants = dict(
        shared,
        CENTER=a.center,
        ROUND_SUM_TO=None if a.residual is None else rounding_to(a.residual.dtype, wanted=True),
        ROUND_TO=rounding_to(a.x.dtype, wanted=True),
    )
    tile = rules.forward(width, Work.RESIDUAL, traffic_of(inputs.streamed), device)
    normalize = prepare_row_forward(float8_forward, inputs, _Written, work=tile, constants=constants)

    in_one_kernel = tile.block % group == 0 or group == width <= tile.block
    block = clamp(triton.next_power_of_2(group), 8, _GROUPS_TILE)
    groups = _GROUPS_TILE // block
    constants = dict(shared, WIDTH=width, GROUPS=groups, BLOCK=block)
    quantize = Launcher(quantize_groups, device, constants=constants, warps=_GROUPS_WARPS)

    def launch(a: Forward, results: Results, empty: Empty) -> None:
        (q, scale, total), rows = results, a.x.numel() // width
        q, stats = q.view(torch.uint8) if device.before_ada else q, empty_stats(empty, rows, a.center)
        if in_one_kernel:
            normalize(a, _Written(q, scale, total, None, stats), empty)
        else:
            normalize(a, _Written(None, None, total, y := empty(a.x.shape, a.x.dtype), stats), empty)
            grid = ceil_div(rows * (width // group), groups), 1
            quantize.launch(grid, y_ptr=y, q_ptr=q, scale_ptr=scale, rows=rows)

    return launch
