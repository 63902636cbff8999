"""Between group norm's passes, a program for each group adds up its channels' parts in a fixed order."""

import triton
import triton.language as tl

from ..common.tile import load, load_parameter, row_sum, store
from ..runtime.overlap import let_next_kernel_start, wait_for_last_kernel
from .group_passes import load_origin
from .planes import positions_in


@triton.jit
def own_group(CHANNELS: tl.constexpr, GROUP: tl.constexpr):
    """This program's sample, and its group there."""
    return (tl.program_id(0) // (CHANNELS // GROUP)).to(tl.int64), tl.program_id(0) % (CHANNELS // GROUP)


@triton.jit
def add_up_parts(sums_ptr, plane, mask, parts, PARTS: tl.constexpr):
    """Both sums of each of these planes."""
    first = tl.zeros((plane.shape[0], PARTS), sums_ptr.dtype.element_ty)
    second = first
    for start in range(0, parts, PARTS):
        part = start + tl.arange(0, PARTS)[None, :]
        pointer = sums_ptr + (plane * parts + part) * 2
        first += tl.load(pointer, mask & (part < parts), other=0.0)
        second += tl.load(pointer + 1, mask & (part < parts), other=0.0)
    return row_sum(first), row_sum(second)


@triton.jit
def store_pair(pointer, first, second, CHANNELS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """In `[N, 2, C]`, for each channel of this program's group."""
    sample, group = own_group(CHANNELS, GROUP)
    pointer += sample * (2 * CHANNELS) + group * GROUP
    for start in range(0, GROUP, BLOCK):
        member = start + tl.arange(0, BLOCK)
        tl.store(pointer + member, first.to(tl.float32), member < GROUP)
        tl.store(pointer + CHANNELS + member, second.to(tl.float32), member < GROUP)


@triton.jit(do_not_specialize=["plane_bytes", "parts"])
def group_statistics(
    x_ptr,
    sums_ptr,
    stats_ptr,
    plane_bytes,
    parts,
    eps,
    LAST: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    wait_for_last_kernel(OVERLAP)
    let_next_kernel_start(OVERLAP)
    sample, group = own_group(CHANNELS, GROUP)
    positions = positions_in(plane_bytes, x_ptr.dtype)
    origin = load_origin(x_ptr, sample, group, positions, True, LAST, CHANNELS, GROUP)
    sums, squares = tl.zeros((BLOCK, 1), tl.float64), tl.zeros((BLOCK, 1), tl.float64)
    for first in range(0, GROUP, BLOCK):
        member = first + tl.arange(0, BLOCK)[:, None]
        found = add_up_parts(
            sums_ptr, sample * CHANNELS + group * GROUP + member, member < GROUP, parts, PARTS
        )
        sums, squares = sums + found[0], squares + found[1]
    count = tl.cast(positions, tl.float64) * GROUP
    distance = tl.sum(sums) / count
    variance = tl.abs(tl.sum(squares) / count - distance * distance).to(tl.float32)
    rstd = tl.rsqrt(variance + tl.cast(eps, tl.float32))
    store_pair(stats_ptr, rstd, origin + distance, CHANNELS, GROUP, BLOCK)


@triton.jit(do_not_specialize=["positions", "parts"])
def group_gradients(
    sums_ptr,
    weight_ptr,
    bias_ptr,
    scale_ptr,
    means_ptr,
    dweight_ptr,
    dbias_ptr,
    dscale_ptr,
    dshift_ptr,
    scale_gap,
    positions,
    parts,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """From each channel's Σ dz·xhat and Σ dz. The weight and the bias get a partial sum from each sample."""
    wait_for_last_kernel(OVERLAP)
    let_next_kernel_start(OVERLAP)
    sample, group = own_group(CHANNELS, GROUP)
    along_xhat, along_ones = tl.zeros((BLOCK, 1), tl.float32), tl.zeros((BLOCK, 1), tl.float32)
    for first in range(0, GROUP, BLOCK):
        member = first + tl.arange(0, BLOCK)[:, None]
        channel, mask = group * GROUP + member, member < GROUP
        weight, bias = (
            load_parameter(weight_ptr, channel, mask, 1.0),
            load_parameter(bias_ptr, channel, mask, 0.0),
        )
        factor = 1 + load(scale_ptr, sample, channel, mask, CHANNELS, scale_gap)
        dgain, doffset = add_up_parts(sums_ptr, sample * CHANNELS + channel, mask, parts, PARTS)
        store(dweight_ptr, sample, channel, mask, CHANNELS, dgain * factor)
        store(dbias_ptr, sample, channel, mask, CHANNELS, doffset * factor)
        store(dscale_ptr, sample, channel, mask, CHANNELS, dgain * weight + doffset * bias)
        store(dshift_ptr, sample, channel, mask, CHANNELS, doffset)
        along_xhat += dgain * (weight * factor)
        along_ones += doffset * (weight * factor)
    share = 1.0 / (tl.cast(positions, tl.float64) * GROUP)
    store_pair(means_ptr, tl.sum(along_xhat) * share, tl.sum(along_ones) * share, CHANNELS, GROUP, BLOCK)
