"""A norm over dimension 1 of a contiguous tensor.

These are row kernels whose rows are the positions of all samples. Adjacent rows, and not adjacent columns,
are adjacent in memory, so a tile is tall.
"""

import functools
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from ...meta.channel_norm import Backward, Forward, Results
from ...meta.common import Empty, Launch
from ..common.activations import activate, activate_grad
from ..common.tile import load, load_parameter, store, tile_rows, trim
from ..rows.shared.forward_loop import normalize_rows
from ..rows.shared.inputs import EPS, Numbers, match_inputs
from ..rows.shared.launch import Made, Pipelined, prepare_row_backward, prepare_row_forward
from ..rows.shared.partial_sums import store_partial
from ..rows.shared.standardize import gradient_sums, restandardize, standardize_grad
from ..rows.shared.wide import in_pass_order, own_chunk
from ..runtime.device import device_of
from ..runtime.launcher import at_least
from ..runtime.overlap import let_next_kernel_start
from . import tiling
from .planes import count_positions, positions_in


@triton.jit
def locate_rows(row, rows, positions, WIDTH: tl.constexpr):
    """The index in x of each row's first channel, and whether the row exists.

    `rows` is a multiple of `positions`. Saying so tells Triton that it ends no vector in the middle.
    """
    return row + row // positions * positions * (WIDTH - 1), row < rows // positions * positions


@triton.jit
def load_affine(weight_ptr, bias_ptr, first, BLOCK: tl.constexpr, WIDTH: tl.constexpr):
    """As a single row, since no thread has adjacent channels."""
    channel = first + tl.arange(0, BLOCK)[None, :]
    mask = channel < WIDTH
    return load_parameter(weight_ptr, channel, mask, 1.0), load_parameter(bias_ptr, channel, mask, 0.0)


@triton.jit
def read_channels(tile, x_ptr, start, positions, weight_ptr, bias_ptr, WIDTH: tl.constexpr):
    """The parameters come first, since Triton gives a result the layout of its latest load."""
    parameters = load_affine(weight_ptr, bias_ptr, tile.first, tile.column.shape[1], WIDTH)
    return load(x_ptr, start, tile.column.to(tl.int64) * positions, tile.mask, 1), parameters


@triton.jit
def write_channels(tile, xhat, parameters, y_ptr, start, positions, ACTIVATION: tl.constexpr):
    weight, bias = parameters
    y = activate(xhat * weight + bias, ACTIVATION)
    store(y_ptr, start, tile.column.to(tl.int64) * positions, tile.mask, 1, y)


@triton.jit(do_not_specialize=["rows"])
def channel_norm_forward(
    x_ptr,
    weight_ptr,
    bias_ptr,
    y_ptr,
    stats_ptr,
    rows,
    plane_bytes,
    eps,
    CENTER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """y = ACTIVATION(xhat·weight + bias)"""
    row, positions = tile_rows(tl.program_id(0), ROWS), positions_in(plane_bytes, x_ptr.dtype)
    start, row_mask = locate_rows(row, rows, positions, WIDTH)
    normalize_rows(
        READ=read_channels,
        read_arguments=(x_ptr, start, positions, weight_ptr, bias_ptr, WIDTH),
        WRITE=write_channels,
        write_arguments=(y_ptr, start, positions, ACTIVATION),
        row=row,
        row_mask=row_mask,
        eps=eps,
        stats_ptr=stats_ptr,
        CENTER=CENTER,
        WIDTH=WIDTH,
        BLOCK=BLOCK,
        READ_AS=x_ptr.dtype.element_ty,
    )


@triton.jit
def fold(values):
    """Adds up the adjacent rows that one thread holds, which leaves a fraction of the registers to sums."""
    RUN: tl.constexpr = min(values.shape[0], 8)
    return tl.sum(tl.reshape(values, (values.shape[0] // RUN, RUN, values.shape[1])), 1)


@triton.jit(do_not_specialize=["rows"])
def channel_norm_backward(
    x_ptr,
    dy_ptr,
    weight_ptr,
    bias_ptr,
    stats_ptr,
    dx_ptr,
    dweight_ptr,
    dbias_ptr,
    sums_out_ptr,
    sums_in_ptr,
    rows,
    plane_bytes,
    CENTER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REACH: tl.constexpr,
    STAGES: tl.constexpr,
    RELOAD: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """With dnormed = dy pulled back through the activation:

    dx = standardize_grad(dnormed·weight)        dweight = Σ dnormed·xhat        dbias = Σ dnormed
    """
    let_next_kernel_start(OVERLAP)
    positions, first = positions_in(plane_bytes, x_ptr.dtype), own_chunk(WIDTH, BLOCK)
    column = first + tl.arange(0, BLOCK)[None, :]
    plane = column.to(tl.int64) * positions
    weight, bias = load_affine(weight_ptr, bias_ptr, first, BLOCK, WIDTH)
    dweight = fold(tl.zeros((ROWS, BLOCK), tl.float32))
    dbias, tiles = dweight, tl.cdiv(rows, ROWS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        row = tile_rows(in_pass_order(tile, tiles, sums_out_ptr), ROWS)
        start, row_mask = locate_rows(row, rows, positions, WIDTH)
        mask = row_mask & (column < WIDTH)
        if RELOAD:  # ahead of x, for its layout
            weight, bias = load_affine(weight_ptr, bias_ptr, first, BLOCK, WIDTH)
        x, dy = load(x_ptr, start, plane, mask, 1), load(dy_ptr, start, plane, mask, 1)
        xhat, rstd = restandardize(x, row, row_mask, stats_ptr, CENTER)
        xhat = trim(xhat, column, WIDTH)
        dnormed = trim(activate_grad(dy, xhat * weight + bias, ACTIVATION), column, WIDTH)
        dweight += fold(dnormed * xhat)
        dbias += fold(dnormed)
        dxhat = dnormed * weight
        sums = gradient_sums(dxhat, xhat, row, row_mask, sums_out_ptr, sums_in_ptr, CENTER, WIDTH)
        store(dx_ptr, start, plane, mask, 1, standardize_grad(dxhat, xhat, rstd, sums, CENTER, WIDTH))
    store_partial(dweight_ptr, dweight, WIDTH)
    store_partial(dbias_ptr, dbias, WIDTH)


def _plane_bytes(a: Forward) -> int:
    """An empty image counts as one position, since the kernels divide by that number."""
    return at_least(count_positions(a.x, 1), 1) * a.x.element_size()


_PLANE: Numbers = dict(plane_bytes=_plane_bytes)


def _for_any_plane(a: Forward, prepare: Callable[..., Launch]) -> Launch:
    """The tiling depends on whether planes are whole vectors, which a call's key does not tell."""
    form = a.channels, a.x.element_size(), a.center, isinstance(a, Backward), device_of(a.x)
    shared = dict(constants=dict(CENTER=a.center, ACTIVATION=a.activation), width=a.channels)
    by_element = prepare(work=tiling.channel_norm(*form, in_vectors=False), **shared)
    by_vector = prepare(work=tiling.channel_norm(*form, in_vectors=True), **shared)

    def launch(a: Forward, results: Any, empty: Empty) -> None:
        in_vectors = (_plane_bytes(a) % 16 == 0) is True  # a symbolic size compiles for any plane
        (by_vector if in_vectors else by_element)(a, results, empty)

    return launch


def prepare_forward(a: Forward) -> Launch:
    inputs = match_inputs(channel_norm_forward, a, _PLANE | EPS)._replace(streamed=[a.x])
    return _for_any_plane(a, functools.partial(prepare_row_forward, channel_norm_forward, inputs, Results))


def prepare_backward(a: Backward) -> Launch:
    prepare = functools.partial(
        prepare_row_backward,
        channel_norm_backward,
        match_inputs(channel_norm_backward, a, _PLANE)._replace(streamed=[a.x, a.dy]),
        a,
        gradients=dict(x=Made.STORED, weight=Made.SUMMED, bias=Made.SUMMED),
        pipelined=Pipelined(),
    )
    return _for_any_plane(a, prepare)
