"""Silu on columns of a wider matrix. PyTorch's own loads those one element at a time, at half the speed."""

from typing import Any

import torch
import triton
import triton.language as tl

from ...meta.common import Empty, Launch
from ...meta.hstu.layer_steps import Silu, SiluBackward, SiluResults
from ..common.activations import activate, activate_grad
from ..common.add_up import prepare_add_up
from ..common.tile import load, store, tile_columns, tile_rows
from ..runtime.device import device_of
from ..runtime.launcher import Launcher, ceil_div, clamp
from .shared.inputs import match_inputs
from .shared.partial_sums import store_partial
from .shared.wide import own_chunk

_TILE_ELEMENTS, _WIDEST_TILE = 2048, 512
_WARPS, _PROGRAMS_AN_SM, _STAGES = 4, 3, 3


@triton.jit(do_not_specialize=["rows"])
def silu_forward(x_ptr, y_ptr, rows, x_gap, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tile_rows(tl.program_id(0), ROWS), tile_columns(own_chunk(WIDTH, BLOCK), ROWS, BLOCK)
    mask = (row < rows) & (column < WIDTH)
    store(y_ptr, row, column, mask, WIDTH, activate(load(x_ptr, row, column, mask, WIDTH, x_gap), "silu"))


@triton.jit(do_not_specialize=["rows"])
def silu_backward(
    x_ptr,
    dy_ptr,
    dx_ptr,
    dx_sums_ptr,
    rows,
    x_gap,
    dy_gap,
    dx_gap,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
):
    """dx = dy·silu'(x)        dx_sums = Σ dx"""
    column, sums = tile_columns(own_chunk(WIDTH, BLOCK), ROWS, BLOCK), tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        row = tile_rows(tile, ROWS)
        mask = (row < rows) & (column < WIDTH)
        x, dy = load(x_ptr, row, column, mask, WIDTH, x_gap), load(dy_ptr, row, column, mask, WIDTH, dy_gap)
        dx = activate_grad(dy, x, "silu")
        store(dx_ptr, row, column, mask, WIDTH, dx, dx_gap)
        sums += dx
    store_partial(dx_sums_ptr, sums, WIDTH)


def _tile(width: int) -> dict[str, Any]:
    block = clamp(triton.next_power_of_2(width), 8, _WIDEST_TILE)
    return dict(WIDTH=width, ROWS=_TILE_ELEMENTS // block, BLOCK=block)


def prepare_forward(a: Silu) -> Launch:
    input_names, inputs_of, absent, _ = match_inputs(silu_forward, a, numbers={})
    tile = _tile(int(a.x.shape[1]))
    launcher = Launcher(
        silu_forward,
        device_of(a.x),
        constants=absent | tile,
        positional=(*input_names, "rows", "y_ptr"),
        warps=_WARPS,
    )

    def launch(a: Silu, results: SiluResults, empty: Empty) -> None:
        rows = a.x.shape[0]
        grid = ceil_div(rows, tile["ROWS"]), ceil_div(tile["WIDTH"], tile["BLOCK"])
        launcher.launch(grid, *inputs_of(a), rows, results.y)

    return launch


def prepare_backward(a: SiluBackward) -> Launch:
    input_names, inputs_of, absent, _ = match_inputs(silu_backward, a, numbers={})
    width, device = int(a.x.shape[1]), device_of(a.x)
    tile = _tile(width)
    launcher = Launcher(
        silu_backward,
        device,
        constants=dict(absent | tile, STAGES=_STAGES),
        positional=(*input_names, "rows", "dx_ptr", "dx_gap", "dx_sums_ptr"),
        warps=_WARPS,
    )
    chunks, add_up = ceil_div(width, tile["BLOCK"]), prepare_add_up(device, width, 1, overlap=False)

    def launch(a: SiluBackward, grads: Any, empty: Empty) -> None:
        rows = a.x.shape[0]
        programs = clamp(ceil_div(rows, tile["ROWS"]), 1, device.sms * _PROGRAMS_AN_SM // chunks)
        partials = None if grads.dx_sums is None else empty((programs, width), torch.float32)
        launcher.launch((programs, chunks), *inputs_of(a), rows, grads.x, grads.x.stride(0) - width, partials)
        if partials is not None:
            add_up(programs, [partials], [grads.dx_sums])

    return launch
