"""Plain norms: layer, RMS and swish."""

from typing import Any

import triton
import triton.language as tl

from ... import backends
from ...internals import size_hint
from ...meta.common import Launch
from ...meta.hstu.layer_steps import NormAndSkip, NormAndSkipResults
from ...meta.norm import Backward, Forward, Results
from ..common.activations import activate, activate_grad, sigmoid, sigmoid_and_rest
from ..common.tile import load, load_parameter, past_token_gaps, rounded, store, tile_columns, tile_rows, trim
from ..runtime import layout
from ..runtime.device import device_of
from ..runtime.overlap import let_next_kernel_start
from .shared.forward_loop import normalize_rows
from .shared.inputs import EPS, Numbers, match_inputs, offset_numbers
from .shared.launch import Made, Pipelined, prepare_row_backward, prepare_row_forward, rounding_to
from .shared.partial_sums import store_partial
from .shared.standardize import gradient_sums, restandardize, standardize_grad
from .shared.wide import in_pass_order, own_chunk, partners_chunk
from .tiling import rules
from .tiling.work import Work
from .wide_backward import wide_norm_backward
from .wide_forward import wide_norm_forward


@triton.jit
def read_x(tile, x_ptr, x_gap, WIDTH: tl.constexpr):
    x = load(x_ptr, tile.row, tile.column, tile.mask, WIDTH, x_gap)
    return x, x


@triton.jit
def write_y(
    tile,
    xhat,
    x,
    y_ptr,
    skip_ptr,
    weight_ptr,
    bias_ptr,
    skip_bias_ptr,
    weight_offset,
    ACTIVATION: tl.constexpr,
    ROUND_TO: tl.constexpr,
    WIDTH: tl.constexpr,
):
    weight = load_parameter(weight_ptr, tile.column, tile.column < WIDTH, 1.0, weight_offset)
    normed = rounded(xhat, ROUND_TO) * weight + load_parameter(
        bias_ptr, tile.column, tile.column < WIDTH, 0.0
    )
    y = x * sigmoid(normed) if ACTIVATION == "swish" else activate(normed, ACTIVATION)
    store(y_ptr, tile.row, tile.column, tile.mask, WIDTH, y)
    skip = x + load_parameter(skip_bias_ptr, tile.column, tile.column < WIDTH, 0.0)
    store(skip_ptr, tile.row, tile.column, tile.mask, WIDTH, skip)


@triton.jit(do_not_specialize=["rows", "heads"])
def norm_forward(
    x_ptr,
    weight_ptr,
    bias_ptr,
    skip_bias_ptr,
    y_ptr,
    stats_ptr,
    skip_ptr,
    rows,
    heads,
    x_gap,
    x_2d_stride,
    eps,
    weight_offset,
    CENTER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROUND_TO: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """y = normed, silu(normed) or x·σ(normed), where normed = xhat·(weight + weight_offset) + bias.

    skip = x + skip_bias
    """
    row = tile_rows(tl.program_id(0), ROWS)
    normalize_rows(
        READ=read_x,
        read_arguments=(past_token_gaps(x_ptr, row, heads, x_gap, x_2d_stride, WIDTH), x_gap, WIDTH),
        WRITE=write_y,
        write_arguments=(
            y_ptr,
            skip_ptr,
            weight_ptr,
            bias_ptr,
            skip_bias_ptr,
            weight_offset,
            ACTIVATION,
            ROUND_TO,
            WIDTH,
        ),
        row=row,
        row_mask=row < rows,
        eps=eps,
        stats_ptr=stats_ptr,
        CENTER=CENTER,
        WIDTH=WIDTH,
        BLOCK=BLOCK,
        READ_AS=x_ptr.dtype.element_ty,
    )


@triton.jit
def partners_sums(
    x_ptr, x_gap, dy_ptr, dy_gap, weight, stats_ptr, row, row_mask, CENTER: tl.constexpr, WIDTH: tl.constexpr
):
    """`gradient_sums` of the other chunk of a pair, for a norm without an activation."""
    column = tile_columns(partners_chunk(weight.shape[1]), weight.shape[0], weight.shape[1])
    mask = row_mask & (column < WIDTH)
    x, dy = load(x_ptr, row, column, mask, WIDTH, x_gap), load(dy_ptr, row, column, mask, WIDTH, dy_gap)
    xhat, _ = restandardize(x, row, row_mask, stats_ptr, CENTER)
    return gradient_sums(dy * weight, xhat, row, row_mask, None, None, CENTER, WIDTH)


@triton.jit(do_not_specialize=["rows", "heads"])
def norm_backward(
    x_ptr,
    dy_ptr,
    dskip_ptr,
    weight_ptr,
    bias_ptr,
    stats_ptr,
    dx_ptr,
    dweight_ptr,
    dbias_ptr,
    dskip_sums_ptr,
    sums_out_ptr,
    sums_in_ptr,
    rows,
    heads,
    x_gap,
    x_2d_stride,
    dy_gap,
    dskip_gap,
    weight_offset,
    CENTER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROUND_TO: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REACH: tl.constexpr,
    STAGES: tl.constexpr,
    RELOAD: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """With dnormed = dy pulled back through the activation:

    dx      = standardize_grad(dnormed·weight) + dskip, plus dy·σ(normed) for swish
    dweight = Σ dnormed·xhat        dbias = Σ dnormed        dskip_sums = Σ dskip
    """
    let_next_kernel_start(OVERLAP)
    column = tile_columns(own_chunk(WIDTH, BLOCK), ROWS, BLOCK)
    weight = load_parameter(weight_ptr, column, column < WIDTH, 1.0, weight_offset)
    bias = load_parameter(bias_ptr, column, column < WIDTH, 0.0)
    dweight, dbias = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    dskip_sums = tl.zeros((ROWS, BLOCK), tl.float32)
    PAIRED: tl.constexpr = WIDTH > BLOCK and sums_in_ptr is None and sums_out_ptr is None
    if PAIRED:
        other = tile_columns(partners_chunk(BLOCK), ROWS, BLOCK)
        other_weight = load_parameter(weight_ptr, other, other < WIDTH, 1.0, weight_offset)
    tiles = tl.cdiv(rows, ROWS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        row = tile_rows(in_pass_order(tile, tiles, sums_out_ptr), ROWS)
        row_mask, x_rows_ptr = row < rows, past_token_gaps(x_ptr, row, heads, x_gap, x_2d_stride, WIDTH)
        if PAIRED:
            other_sums = partners_sums(
                x_rows_ptr, x_gap, dy_ptr, dy_gap, other_weight, stats_ptr, row, row_mask, CENTER, WIDTH
            )
        mask = row_mask & (column < WIDTH)
        x = load(x_rows_ptr, row, column, mask, WIDTH, x_gap)
        dy = load(dy_ptr, row, column, mask, WIDTH, dy_gap)
        if RELOAD:
            weight = load_parameter(weight_ptr, column, column < WIDTH, 1.0, weight_offset)
            bias = load_parameter(bias_ptr, column, column < WIDTH, 0.0)
        xhat, rstd = restandardize(x, row, row_mask, stats_ptr, CENTER)
        weighted = rounded(xhat, ROUND_TO)
        normed = weighted * weight + bias
        if ACTIVATION == "swish":
            sigma, rest = sigmoid_and_rest(normed)
            direct = dy * sigma
            dnormed = direct * (x * rest)
        else:
            dnormed = activate_grad(dy, normed, ACTIVATION)
        dxhat, xhat = trim(dnormed * weight, column, REACH), trim(xhat, column, REACH)
        if ACTIVATION == "swish":  # ahead of the sums, so that one array fewer has to outlast them
            partial_dx = trim(tl.fma(dxhat, rstd, direct), column, REACH)
        sums = gradient_sums(dxhat, xhat, row, row_mask, sums_out_ptr, sums_in_ptr, CENTER, WIDTH)
        if PAIRED:
            sums = sums[0] + other_sums[0], sums[1] + other_sums[1]
        dweight += dnormed * weighted
        dbias += dnormed
        if ACTIVATION != "swish":
            dx = standardize_grad(dxhat, xhat, rstd, sums, CENTER, WIDTH)
        elif WIDTH == 1 and CENTER:  # where the norm's terms must cancel exactly
            dx = direct
        else:  # the rest of `standardize_grad`, in two instructions
            share = rstd * (-1.0 / WIDTH)
            dx = tl.fma(xhat, sums[0] * share, partial_dx + sums[1] * share)
        if dskip_ptr is not None:
            dskip = load(dskip_ptr, row, column, mask, WIDTH, dskip_gap)
            dx, dskip_sums = dx + dskip, dskip_sums + dskip
        store(dx_ptr, row, column, mask, WIDTH, dx)
    store_partial(dweight_ptr, dweight, WIDTH)
    store_partial(dbias_ptr, dbias, WIDTH)
    store_partial(dskip_sums_ptr, dskip_sums, WIDTH)


def _constants(a: Forward) -> dict[str, Any]:
    return dict(
        CENTER=a.center,
        ACTIVATION=a.activation,
        ROUND_TO=rounding_to(a.x.dtype, wanted=a.round_before_weight),
    )


def _numbers(a: Forward) -> Numbers:
    is_by_head = a.x.dim() >= 3 and not layout.is_contiguous(a.x)
    return dict(offset_numbers(a), heads=(lambda a: a.x.shape[-2]) if is_by_head else None)


def _work(a: Forward) -> Work:
    if a.activation != "none":
        return Work.ACTIVATED
    return Work.LEAN if a.bias is None else Work.AFFINE


def _backward_work(a: Backward) -> Work:
    if a.dskip is None:
        return _work(a)
    return Work.HEAVY if a.needs.dskip_sums else Work.RESIDUAL


def _wide_tiling(a: Forward) -> rules.Tiling | None:
    width, device = size_hint(a.x.shape[-1]), device_of(a.x)
    if isinstance(a, Backward):
        name, itemsize = "_norm_backward", max(a.x.element_size(), a.dy.element_size())
        tiling = rules.wide_backward(width, _backward_work(a), itemsize, device)
    else:
        name, itemsize = "_norm", max(a.x.element_size(), (a.out_dtype or a.x.dtype).itemsize)
        tiling = rules.wide_forward(width, _work(a), itemsize, device)
    return tiling if tiling and backends.serves("hopper_wide_norm", name, None) else None


def is_traceable(a: Forward) -> bool:
    """Inductor cannot analyze the wide kernels' prefetches and waits."""
    return _wide_tiling(a) is None


def _prepare_forward(
    kernel: Any, a: Forward, results: Any, work: Work | rules.Tiling, **absent: None
) -> Launch:
    inputs = match_inputs(kernel, a, _numbers(a) | EPS)
    return prepare_row_forward(kernel, inputs, results, work=work, constants=_constants(a) | absent)


def prepare_forward(a: Forward) -> Launch:
    if not device_of(a.x).traced and (wide := _wide_tiling(a)):
        return _prepare_forward(wide_norm_forward, a, Results, wide)
    return _prepare_forward(norm_forward, a, Results, _work(a), skip_bias_ptr=None, skip_ptr=None)


def prepare_with_skip(a: NormAndSkip) -> Launch:
    return _prepare_forward(norm_forward, a, NormAndSkipResults, _work(a))


def prepare_backward(a: Backward) -> Launch:
    for_teams = None if device_of(a.x).traced else _wide_tiling(a)
    kernel = wide_norm_backward if for_teams else norm_backward
    return prepare_row_backward(
        kernel,
        match_inputs(kernel, a, _numbers(a)),
        a,
        gradients=dict(x=Made.STORED, weight=Made.SUMMED, bias=Made.SUMMED, dskip_sums=Made.COLUMN_SUMS),
        work=for_teams or _backward_work(a),
        constants=_constants(a),
        pipelined=Pipelined(reloaded=(a.weight, None if a.activation == "none" else a.bias)),
    )
