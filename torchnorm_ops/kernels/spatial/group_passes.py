"""Group norm's two passes over x in each direction: one for each channel's sums, and one for the results.

A program has a block of one sample's channels, and one *part* of their positions: every so many tiles. A
tile's columns are adjacent in memory, so they are channels if LAST, and otherwise positions. The second pass
runs from the last position to the first, and so starts in the L2 cache.
"""

import triton
import triton.language as tl

from ..common.activations import activate, activate_grad
from ..common.tile import load, load_parameter, store, tile_columns
from ..rows.shared.standardize import standardize_grad
from ..runtime.overlap import let_next_kernel_start, wait_for_last_kernel
from .planes import positions_in

LONGEST_RUN = tl.constexpr(128)  # tiles. A float32 sum's error grows with its number of terms.


@triton.jit
def own_block(CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's sample, and its first channel."""
    BLOCKS: tl.constexpr = (CHANNELS - 1) // BLOCK + 1
    return (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BLOCK


@triton.jit
def tile_channels(first, LAST: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr):
    return tile_columns(first, STEP, BLOCK) if LAST else first + tl.arange(0, BLOCK)[:, None]


@triton.jit
def locate(tile, sample, channel, positions, LAST: tl.constexpr, CHANNELS: tl.constexpr, STEP: tl.constexpr):
    """Each element's index in x, and whether it exists."""
    position = tl.cast(tile, tl.int64) * STEP + tl.expand_dims(tl.arange(0, STEP), 1 if LAST else 0)
    if LAST:
        index = (sample * positions + position) * CHANNELS + channel
    else:
        index = (sample * CHANNELS + channel) * positions + position
    return index, (channel < CHANNELS) & (position < positions)


@triton.jit
def load_at(pointer, index, mask):
    return load(pointer, 0, index, mask, 0)


@triton.jit
def load_origin(
    x_ptr, sample, group, positions, mask, LAST: tl.constexpr, CHANNELS: tl.constexpr, GROUP: tl.constexpr
):
    """The group's first value, about which its moments are kept."""
    first = sample * CHANNELS * positions + tl.cast(group * GROUP, tl.int64) * (1 if LAST else positions)
    return tl.load(x_ptr + first, mask & (positions > 0), other=0.0).to(tl.float32).to(tl.float64)


@triton.jit
def load_gain_and_offset(
    weight_ptr, bias_ptr, scale_ptr, shift_ptr, scale_gap, shift_gap, sample, channel, CHANNELS: tl.constexpr
):
    """The four parameters as two, for z = xhat·gain + offset."""
    mask = channel < CHANNELS
    factor = 1 + load(scale_ptr, sample, channel, mask, CHANNELS, scale_gap)
    shift = load(shift_ptr, sample, channel, mask, CHANNELS, shift_gap)
    weight = load_parameter(weight_ptr, channel, mask, 1.0)
    bias = load_parameter(bias_ptr, channel, mask, 0.0)
    return weight * factor, bias * factor + shift


@triton.jit
def load_pair(pointer, sample, channel, CHANNELS: tl.constexpr):
    """From `[N, 2, C]`. With one pair for a group, these would be gathers, and cost layout conversions."""
    mask = channel < CHANNELS
    first = load(pointer, 2 * sample, channel, mask, CHANNELS)
    return first, load(pointer, 2 * sample + 1, channel, mask, CHANNELS)


@triton.jit
def store_sums(sums_ptr, sample, channel, first_sum, second_sum, CHANNELS: tl.constexpr):
    """In `[N, C, parts, 2]`."""
    sums_ptr += ((sample * CHANNELS + channel) * tl.num_programs(1) + tl.program_id(1)) * 2
    tl.store(sums_ptr, first_sum, channel < CHANNELS)
    tl.store(sums_ptr + 1, second_sum, channel < CHANNELS)


@triton.jit
def restated(sums, squares, count, distance):
    """Σ d and Σ d² of that many values, with the distance added to each d."""
    moved = sums + distance * count
    return moved, squares + distance * (sums + moved)


@triton.jit
def group_moments(
    x_ptr,
    sums_ptr,
    plane_bytes,
    LAST: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Σ d and Σ d² in float64, where d = x − the group's origin.

    The loop is in float32, and so sums each run of tiles about a pivot: the mean of those before it. They are
    at least a quarter of all so far, so no outlier can move the pivot by two standard deviations.
    """
    let_next_kernel_start(OVERLAP)
    ALONG: tl.constexpr = 0 if LAST else 1
    positions, part, parts = positions_in(plane_bytes, x_ptr.dtype), tl.program_id(1), tl.num_programs(1)
    sample, first = own_block(CHANNELS, BLOCK)
    channel, own = tile_channels(first, LAST, BLOCK, STEP), first + tl.arange(0, BLOCK)
    origin = load_origin(x_ptr, sample, own // GROUP, positions, own < CHANNELS, LAST, CHANNELS, GROUP)

    index, mask = locate(part, sample, channel, positions, LAST, CHANNELS, STEP)
    x = load_at(x_ptr, index, mask)
    count = tl.minimum(tl.maximum(positions - part * STEP, 0), STEP).to(tl.int64)
    pivot = tl.sum(x, ALONG) / tl.maximum(count, 1).to(tl.float32)
    sums = tl.where(mask, x - tl.expand_dims(pivot, ALONG), 0.0)
    squares, run_end = sums * sums, 4 * count
    total, total_squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for tile in tl.range(part + parts, tl.cdiv(positions, STEP), parts, num_stages=STAGES):
        index, mask = locate(tile, sample, channel, positions, LAST, CHANNELS, STEP)
        x = load_at(x_ptr, index, mask)
        if count == run_end:
            total, total_squares = total + tl.sum(sums, ALONG), total_squares + tl.sum(squares, ALONG)
            mean = pivot + total / count.to(tl.float32)
            total, total_squares = restated(total, total_squares, count.to(tl.float32), pivot - mean)
            sums, squares = tl.zeros_like(sums), tl.zeros_like(sums)
            pivot, run_end = mean, tl.minimum(4 * count, count + LONGEST_RUN * STEP)
        deviation = tl.where(mask, x - tl.expand_dims(pivot, ALONG), 0.0)
        sums += deviation
        squares += deviation * deviation
        count += tl.minimum(positions - tile * STEP, STEP)

    total = (total + tl.sum(sums, ALONG)).to(tl.float64)
    total_squares = (total_squares + tl.sum(squares, ALONG)).to(tl.float64)
    total, total_squares = restated(total, total_squares, count.to(tl.float64), pivot.to(tl.float64) - origin)
    store_sums(sums_ptr, sample, own, total, total_squares, CHANNELS)


@triton.jit
def group_forward(
    x_ptr,
    weight_ptr,
    bias_ptr,
    scale_ptr,
    shift_ptr,
    stats_ptr,
    y_ptr,
    scale_gap,
    shift_gap,
    plane_bytes,
    ACTIVATION: tl.constexpr,
    LAST: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """y = ACTIVATION(xhat·gain + offset)"""
    wait_for_last_kernel(OVERLAP)
    positions = positions_in(plane_bytes, x_ptr.dtype)
    sample, first = own_block(CHANNELS, BLOCK)
    channel, tiles = tile_channels(first, LAST, BLOCK, STEP), tl.cdiv(positions, STEP)
    rstd, mean = load_pair(stats_ptr, sample, channel, CHANNELS)
    gain, offset = load_gain_and_offset(
        weight_ptr, bias_ptr, scale_ptr, shift_ptr, scale_gap, shift_gap, sample, channel, CHANNELS
    )
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=STAGES):
        index, mask = locate(tiles - 1 - tile, sample, channel, positions, LAST, CHANNELS, STEP)
        z = (load_at(x_ptr, index, mask) - mean) * (rstd * gain) + offset
        store(y_ptr, 0, index, mask, 0, activate(z, ACTIVATION))


@triton.jit
def group_backward(
    x_ptr,
    dy_ptr,
    weight_ptr,
    bias_ptr,
    scale_ptr,
    shift_ptr,
    stats_ptr,
    sums_ptr,
    means_ptr,
    dx_ptr,
    scale_gap,
    shift_gap,
    plane_bytes,
    ACTIVATION: tl.constexpr,
    LAST: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """With dz = dy pulled back through the activation, the first pass stores Σ dz·xhat and Σ dz.

    The second gets their means over each group, weighted by the gains. dx = standardize_grad(dz·gain)
    """
    FIRST_PASS: tl.constexpr = dx_ptr is None
    wait_for_last_kernel(OVERLAP and not FIRST_PASS)
    let_next_kernel_start(OVERLAP)
    positions = positions_in(plane_bytes, x_ptr.dtype)
    sample, first = own_block(CHANNELS, BLOCK)
    channel, tiles = tile_channels(first, LAST, BLOCK, STEP), tl.cdiv(positions, STEP)
    rstd, mean = load_pair(stats_ptr, sample, channel, CHANNELS)
    gain, offset = load_gain_and_offset(
        weight_ptr, bias_ptr, scale_ptr, shift_ptr, scale_gap, shift_gap, sample, channel, CHANNELS
    )
    if FIRST_PASS:
        dgain = tl.zeros((STEP, BLOCK) if LAST else (BLOCK, STEP), tl.float32)
        doffset = dgain
    else:
        means = load_pair(means_ptr, sample, channel, CHANNELS)
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=STAGES):
        in_order = tile if FIRST_PASS else tiles - 1 - tile
        index, mask = locate(in_order, sample, channel, positions, LAST, CHANNELS, STEP)
        xhat = tl.where(mask, (load_at(x_ptr, index, mask) - mean) * rstd, 0.0)
        dz = activate_grad(load_at(dy_ptr, index, mask), xhat * gain + offset, ACTIVATION)
        if FIRST_PASS:
            dgain += dz * xhat
            doffset += dz
        else:
            dx = standardize_grad(dz * gain, xhat, rstd, means, CENTER=True, WIDTH=1)  # as they are means
            store(dx_ptr, 0, index, mask, 0, dx)
    if FIRST_PASS:
        ALONG: tl.constexpr = 0 if LAST else 1
        own = first + tl.arange(0, BLOCK)
        store_sums(sums_ptr, sample, own, tl.sum(dgain, ALONG), tl.sum(doffset, ALONG), CHANNELS)
