"""Norm, multiply, dropout.

A token is one row of x, X_WIDTH wide. In the group form it has HEADS rows to normalize. In the layer form it
has one, and HEADS is None.
"""

import math
from typing import Any

import triton
import triton.language as tl

from ...meta import mul_dropout as meta
from ...meta.common import Launch
from ..common.activations import activate, activate_grad
from ..common.tile import load, load_parameter, row_sum, store, tile_columns, tile_rows, trim
from ..runtime.overlap import let_next_kernel_start
from .shared.dropout import drop, keep_mask, load_seed, logical_rows
from .shared.forward_loop import normalize_rows
from .shared.inputs import EPS, dropout_numbers, match_inputs
from .shared.launch import Made, Pipelined, prepare_row_backward, prepare_row_forward
from .shared.partial_sums import store_partial, store_partial_by_head
from .shared.standardize import pair_of_sums, restandardize, standardize_grad
from .shared.wide import in_pass_order, own_chunk
from .tiling.work import Work

PRODUCT_STREAM = tl.constexpr(meta.PRODUCT_STREAM)
U_STREAM = tl.constexpr(meta.U_STREAM)
X_STREAM = tl.constexpr(meta.X_STREAM)


@triton.jit
def locate(row, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    """Each row's token, and the column of x at which it starts."""
    if HEADS is None:
        token, start = row, 0
    else:
        token, start = row // HEADS, (row % HEADS).to(tl.int32) * WIDTH
    return token, start


@triton.jit
def load_affine(weight_ptr, bias_ptr, row, column, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    if HEADS is None:
        index, mask = column, column < WIDTH
    else:
        index, mask = row % HEADS, row >= 0
    return load_parameter(weight_ptr, index, mask, 1.0), load_parameter(bias_ptr, index, mask, 0.0)


@triton.jit
def store_affine_partial(pointer, sums, row, column, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    if HEADS is None:
        store_partial(pointer, sums, WIDTH)
    elif pointer is not None:
        pointer += tl.program_id(1) * tl.num_programs(0) * row.shape[0]
        tl.store(pointer + row, row_sum(trim(sums, column, WIDTH)))


@triton.jit
def read_x_and_u(
    tile,
    token,
    start,
    x_ptr,
    x_gap,
    u_ptr,
    u_gap,
    y_ptr,
    seed_ptr,
    row_ids_ptr,
    threshold,
    scale,
    U_BLOCK: tl.constexpr,
    X_BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    X_WIDTH: tl.constexpr,
    Y_WIDTH: tl.constexpr,
):
    """Also writes the blocks that need no norm, and draws the product's mask while it waits for loads."""
    column = start + tile.column
    x = load(x_ptr, token, column, tile.mask, X_WIDTH, x_gap)
    u = load(u_ptr, token, column, tile.mask & tile.writes, X_WIDTH, u_gap)
    seed, mask_row = load_seed(seed_ptr), logical_rows(row_ids_ptr, token, tile.row_mask)
    if tile.writes:
        if U_BLOCK is not None:
            keep_u = keep_mask(seed, mask_row, start + tile.first, threshold, U_STREAM, column.shape[1], RUN)
            store(y_ptr, token, column, tile.mask, Y_WIDTH, drop(activate(u, U_BLOCK), keep_u, scale))
        if X_BLOCK:
            keep_x = keep_mask(seed, mask_row, start + tile.first, threshold, X_STREAM, column.shape[1], RUN)
            store(y_ptr, token, Y_WIDTH - 2 * X_WIDTH + column, tile.mask, Y_WIDTH, drop(x, keep_x, scale))
    keep = keep_mask(seed, mask_row, start + tile.first, threshold, PRODUCT_STREAM, column.shape[1], RUN)
    return x, (u, keep)


@triton.jit
def write_product(
    tile,
    xhat,
    kept,
    token,
    start,
    y_ptr,
    weight_ptr,
    bias_ptr,
    scale,
    HEADS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    X_WIDTH: tl.constexpr,
    Y_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
):
    u, keep = kept
    weight, bias = load_affine(weight_ptr, bias_ptr, tile.row, tile.column, HEADS, WIDTH)
    product = (xhat * weight + bias) * activate(u, ACTIVATION)
    column = Y_WIDTH - X_WIDTH + (start + tile.column)
    store(y_ptr, token, column, tile.mask, Y_WIDTH, drop(product, keep, scale))


@triton.jit(do_not_specialize=["rows", "threshold"])
def mul_dropout_forward(
    x_ptr,
    u_ptr,
    weight_ptr,
    bias_ptr,
    seed_ptr,
    row_ids_ptr,
    y_ptr,
    stats_ptr,
    rows,
    x_gap,
    u_gap,
    threshold,
    scale,
    eps,
    HEADS: tl.constexpr,
    U_BLOCK: tl.constexpr,
    X_BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RUN: tl.constexpr,
    X_WIDTH: tl.constexpr,
    Y_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """y = drop([U_BLOCK(u) | x | (xhat·weight + bias)·ACTIVATION(u)]), less the blocks that are off."""
    row = tile_rows(tl.program_id(0), ROWS)
    row_mask = row < rows
    token, start = locate(row, HEADS, WIDTH)
    normalize_rows(
        READ=read_x_and_u,
        read_arguments=(
            token,
            start,
            x_ptr,
            x_gap,
            u_ptr,
            u_gap,
            y_ptr,
            seed_ptr,
            row_ids_ptr,
            threshold,
            scale,
            U_BLOCK,
            X_BLOCK,
            RUN,
            X_WIDTH,
            Y_WIDTH,
        ),
        WRITE=write_product,
        write_arguments=(
            token,
            start,
            y_ptr,
            weight_ptr,
            bias_ptr,
            scale,
            HEADS,
            ACTIVATION,
            X_WIDTH,
            Y_WIDTH,
            WIDTH,
        ),
        row=row,
        row_mask=row_mask,
        eps=eps,
        stats_ptr=stats_ptr,
        CENTER=True,
        WIDTH=WIDTH,
        BLOCK=BLOCK,
        READ_AS=x_ptr.dtype.element_ty,
    )


@triton.jit
def term(first, second, dx_gap):
    """A product for a row's sum. The compiler may fuse either of two such products with their addition.

    The HSTU layer, which gives dx a gap, must get the same bits with and without y. So there neither fuses.
    Other calls have no need to pay for that.
    """
    return first * second if dx_gap is None else tl.fma(first, second, 0.0)


@triton.jit
def once_loaded(dy, y, rows):
    """y, made to depend on dy. Otherwise one warp could store it over a dy that another has yet to load."""
    return tl.where(rows < 0, dy, y)


@triton.jit(do_not_specialize=["rows", "threshold"])
def mul_dropout_backward(
    x_ptr,
    u_ptr,
    dy_ptr,
    weight_ptr,
    bias_ptr,
    seed_ptr,
    row_ids_ptr,
    stats_ptr,
    dx_ptr,
    du_ptr,
    dweight_ptr,
    dbias_ptr,
    du_sums_ptr,
    y_ptr,
    sums_out_ptr,
    sums_in_ptr,
    rows,
    x_gap,
    u_gap,
    dy_gap,
    dx_gap,
    du_gap,
    y_gap,
    threshold,
    scale,
    HEADS: tl.constexpr,
    U_BLOCK: tl.constexpr,
    X_BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RUN: tl.constexpr,
    X_WIDTH: tl.constexpr,
    Y_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REACH: tl.constexpr,
    STAGES: tl.constexpr,
    RELOAD: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """With [du_block | dx_block | dproduct] = drop(dy), and dnormed = dproduct·ACTIVATION(u):

    dx      = standardize_grad(dnormed·weight) + dx_block
    du      = dproduct·(xhat·weight + bias)·ACTIVATION'(u) + du_block·U_BLOCK'(u)
    dweight = Σ dnormed·xhat        dbias = Σ dnormed        du_sums = Σ du

    It can also write y again, which spares the HSTU layer a second forward. dx may overwrite u, and y may
    overwrite dy, as each element depends on the one that it replaces.
    """
    let_next_kernel_start(OVERLAP)
    first_row, first = tile_rows(tl.program_id(0), ROWS), own_chunk(WIDTH, BLOCK)
    column = tile_columns(first, ROWS, BLOCK)
    _, start = locate(first_row, HEADS, WIDTH)
    x_column, mask_start = start + column, start + first
    weight, bias = load_affine(weight_ptr, bias_ptr, first_row, column, HEADS, WIDTH)
    seed = load_seed(seed_ptr)
    dweight, dbias = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    du_sums = tl.zeros((ROWS, BLOCK), tl.float32)
    tiles = tl.cdiv(rows, ROWS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        row = tile_rows(in_pass_order(tile, tiles, sums_out_ptr), ROWS)
        row_mask = row < rows
        mask = row_mask & (column < WIDTH)
        token = row // (X_WIDTH // WIDTH)
        mask_row = logical_rows(row_ids_ptr, token, row_mask)
        x = load(x_ptr, token, x_column, mask, X_WIDTH, x_gap)
        u = load(u_ptr, token, x_column, mask, X_WIDTH, u_gap)
        if RELOAD:
            weight, bias = load_affine(weight_ptr, bias_ptr, first_row, column, HEADS, WIDTH)
        xhat, rstd = restandardize(x, row, row_mask, stats_ptr, CENTER=True)

        keep = keep_mask(seed, mask_row, mask_start, threshold, PRODUCT_STREAM, BLOCK, RUN)
        dproduct = drop(load(dy_ptr, token, Y_WIDTH - X_WIDTH + x_column, mask, Y_WIDTH, dy_gap), keep, scale)
        normed, gate = xhat * weight + bias, activate(u, ACTIVATION)
        du = activate_grad(dproduct * normed, u, ACTIVATION)
        product = once_loaded(dproduct, drop(normed * gate, keep, scale), rows)
        store(y_ptr, token, Y_WIDTH - X_WIDTH + x_column, mask, Y_WIDTH, product, y_gap)
        if U_BLOCK is not None:
            keep = keep_mask(seed, mask_row, mask_start, threshold, U_STREAM, BLOCK, RUN)
            du_block = drop(load(dy_ptr, token, x_column, mask, Y_WIDTH, dy_gap), keep, scale)
            du += activate_grad(du_block, u, U_BLOCK)
            u_block = once_loaded(du_block, drop(activate(u, U_BLOCK), keep, scale), rows)
            store(y_ptr, token, x_column, mask, Y_WIDTH, u_block, y_gap)
        store(du_ptr, token, x_column, mask, X_WIDTH, du, du_gap)
        du_sums += du

        dnormed = dproduct * gate
        dweight += dnormed * xhat
        dbias += dnormed
        dxhat, xhat = trim(term(dnormed, weight, dx_gap), column, REACH), trim(xhat, column, REACH)
        sums = pair_of_sums(term(dxhat, xhat, dx_gap), dxhat, row, row_mask, sums_out_ptr, sums_in_ptr, WIDTH)
        dx = standardize_grad(dxhat, xhat, rstd, sums, CENTER=True, WIDTH=WIDTH)
        if X_BLOCK:
            keep = keep_mask(seed, mask_row, mask_start, threshold, X_STREAM, BLOCK, RUN)
            y_column = Y_WIDTH - 2 * X_WIDTH + x_column
            dx_block = load(dy_ptr, token, y_column, mask, Y_WIDTH, dy_gap)
            dx += drop(dx_block, keep, scale)
            # Not after its dropout: a second use of that product would change how dx's sum is rounded.
            x_block = once_loaded(dx_block, drop(x, keep, scale), rows)
            store(y_ptr, token, y_column, mask, Y_WIDTH, x_block, y_gap)
        store(dx_ptr, token, x_column, mask, X_WIDTH, dx, dx_gap)
    store_affine_partial(dweight_ptr, dweight, first_row, column, HEADS, WIDTH)
    store_affine_partial(dbias_ptr, dbias, first_row, column, HEADS, WIDTH)
    store_partial_by_head(du_sums_ptr, du_sums, HEADS is not None, WIDTH)


def _blocks(a: meta.Forward) -> int:
    return 1 + a.concat_u + a.concat_x


def _work(a: meta.Forward) -> Work:
    return Work.HEAVY if _blocks(a) > 1 else Work.GATED


def _constants(a: meta.Forward) -> dict[str, Any]:
    x_width, heads = int(a.x.shape[-1]), a.heads or 1
    return dict(
        HEADS=a.heads,
        U_BLOCK=("silu" if a.silu_u else "none") if a.concat_u else None,
        X_BLOCK=a.concat_x,
        ACTIVATION=a.activation,
        RUN=8 if heads == 1 else math.gcd(x_width // heads, 8),  # a head may start between multiples of 8
        X_WIDTH=x_width,
        Y_WIDTH=x_width * _blocks(a),
    )


def prepare_forward(a: meta.Forward) -> Launch:
    inputs = match_inputs(mul_dropout_forward, a, dropout_numbers(a) | EPS)
    return prepare_row_forward(
        mul_dropout_forward, inputs, meta.Results, work=_work(a), constants=_constants(a), heads=a.heads
    )


def prepare_backward(a: meta.Backward) -> Launch:
    stored = Made.STORED_WITH_GAP if a.writes_slices else Made.STORED
    return prepare_row_backward(
        mul_dropout_backward,
        match_inputs(mul_dropout_backward, a, dropout_numbers(a)),
        a,
        gradients=dict(
            x=stored,
            u=stored,
            weight=Made.SUMMED,
            bias=Made.SUMMED,
            du_sums=Made.COLUMN_SUMS,
            y=Made.RECOMPUTED,
        ),
        work=Work.HEAVY if a.needs.du_sums else _work(a),
        constants=_constants(a),
        pipelined=Pipelined(reloaded=() if a.heads else (a.weight, a.bias)),
        heads=a.heads,
    )
