"""Launching group norm: a pass for sums, a small kernel for their totals, and a pass for the results."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from ...internals import size_hint
from ...meta.common import Empty, Launch
from ...meta.group_norm import Backward, Forward, Gradients, Results
from ..common.add_up import prepare_add_up
from ..runtime import layout
from ..runtime.device import Device, device_of
from ..runtime.launcher import Launcher, at_least, ceil_div, clamp
from ..runtime.overlap import can_overlap
from . import tiling
from .group_passes import group_backward, group_forward, group_moments
from .group_totals import group_gradients, group_statistics
from .planes import count_positions

_TOTALS_TILE = 2048


class Pass(NamedTuple):
    launcher: Launcher
    blocks: int  # of channels
    step: int
    programs: int

    def grid(self, samples: int, positions: int) -> tuple[int, int]:
        """The positions are cut into as many parts as fill the GPU."""
        blocks = samples * self.blocks
        return blocks, clamp(ceil_div(positions, self.step), 1, self.programs // at_least(blocks, 1))


def _sizes(a: Forward, device: Device) -> dict[str, Any]:
    return dict(CHANNELS=a.channels, OVERLAP=can_overlap(device))


def _prepare_passes(
    a: Forward, for_sums: tuple[Any, dict[str, Any]], for_results: tuple[Any, dict[str, Any]]
) -> Callable[[int], tuple[Pass, Pass]]:
    """What gives both passes for a number of positions. Each is a kernel, with constants of its own."""
    device, channels, is_last, itemsize = device_of(a.x), a.channels, a.channels_last, a.x.element_size()
    shared = dict(_sizes(a, device), LAST=is_last, STAGES=tiling.GROUP_STAGES)

    def prepare(kernel: Any, own: dict[str, Any], tile: tiling.GroupTile, programs: int, early: bool) -> Pass:
        constants = dict(shared, **own, BLOCK=tile.block, STEP=tile.step)
        launcher = Launcher(kernel, device, constants=constants, warps=tiling.GROUP_WARPS, starts_early=early)
        return Pass(launcher, ceil_div(channels, tile.block), tile.step, programs * device.sms)

    @functools.cache
    def passes(step: int | None) -> tuple[Pass, Pass]:
        tile = tiling.group_norm(channels, step, itemsize)
        return (
            prepare(*for_sums, tile, tiling.PROGRAMS_FOR_SUMS, early=False),
            prepare(*for_results, tile, tiling.PROGRAMS_FOR_RESULTS, early=can_overlap(device)),
        )

    return lambda positions: passes(None if is_last else tiling.step_in_planes(size_hint(positions)))


def _prepare_totals(kernel: Any, a: Forward, **more: Any) -> Launcher:
    device, group = device_of(a.x), a.channels // a.groups
    block = min(next_power_of_2(group), 64)
    constants = dict(
        _sizes(a, device), **more, GROUP=group, BLOCK=block, PARTS=min(_TOTALS_TILE // block, 512)
    )
    return Launcher(kernel, device, constants=constants, warps=8, starts_early=can_overlap(device))


def _parameters(a: Forward) -> dict[str, Any]:
    """A scale and a shift are often the halves of one projection, and are read in place."""
    (scale, scale_gap), (shift, shift_gap) = layout.with_gap(a.scale), layout.with_gap(a.shift)
    return dict(
        weight_ptr=layout.contiguous(a.weight),
        bias_ptr=layout.contiguous(a.bias),
        scale_ptr=scale,
        shift_ptr=shift,
        scale_gap=scale_gap,
        shift_gap=shift_gap,
    )


def _empty_sums(a: Forward, parts: int, dtype: torch.dtype, empty: Empty) -> Tensor:
    """`[N, C, parts, 2]`, but flat, or a compiled graph would guard on whether there is just one part."""
    return empty((a.x.shape[0] * a.channels * parts * 2,), dtype)


def prepare_forward(a: Forward) -> Launch:
    passes = _prepare_passes(
        a, (group_moments, dict(GROUP=a.channels // a.groups)), (group_forward, dict(ACTIVATION=a.activation))
    )
    totals = _prepare_totals(group_statistics, a, LAST=a.channels_last)

    def launch(a: Forward, results: Results, empty: Empty) -> None:
        samples, positions = a.x.shape[0], count_positions(a.x, a.channel_dim)
        image = dict(x_ptr=layout.contiguous(a.x), plane_bytes=positions * a.x.element_size())
        parameters, (first, second) = _parameters(a), passes(positions)
        _, parts = grid = first.grid(samples, positions)
        sums = _empty_sums(a, parts, torch.float64, empty)
        first.launcher.launch(grid, **image, sums_ptr=sums)
        totals.launch(
            (samples * a.groups, 1), **image, sums_ptr=sums, stats_ptr=results.stats, parts=parts, eps=a.eps
        )
        second.launcher.launch(
            second.grid(samples, positions), **image, **parameters, stats_ptr=results.stats, y_ptr=results.y
        )

    return launch


def prepare_backward(a: Backward) -> Launch:
    passes = _prepare_passes(
        a,
        (group_backward, dict(ACTIVATION=a.activation, means_ptr=None, dx_ptr=None)),
        (group_backward, dict(ACTIVATION=a.activation, sums_ptr=None)),
    )
    totals, device = _prepare_totals(group_gradients, a), device_of(a.x)
    summed = [name for name in ("weight", "bias") if getattr(a.needs, name)]
    add_up = prepare_add_up(device, a.channels, len(summed), can_overlap(device))

    def launch(a: Backward, grads: Gradients, empty: Empty) -> None:
        samples, positions = a.x.shape[0], count_positions(a.x, a.channel_dim)
        inputs = dict(
            _parameters(a),
            x_ptr=layout.contiguous(a.x),
            dy_ptr=layout.contiguous(a.dy),
            stats_ptr=layout.contiguous(a.stats),
            plane_bytes=positions * a.x.element_size(),
        )
        first, second = passes(positions)
        _, parts = grid = first.grid(samples, positions)
        sums, means = _empty_sums(a, parts, torch.float32, empty), empty(a.stats.shape, torch.float32)
        partials = {name: empty((samples, a.channels), torch.float32) for name in summed}
        first.launcher.launch(grid, **inputs, sums_ptr=sums)
        totals.launch(
            (samples * a.groups, 1),
            **{name: inputs[name] for name in ("weight_ptr", "bias_ptr", "scale_ptr", "scale_gap")},
            sums_ptr=sums,
            means_ptr=means,
            dweight_ptr=partials.get("weight"),
            dbias_ptr=partials.get("bias"),
            dscale_ptr=grads.scale,
            dshift_ptr=grads.shift,
            positions=positions,
            parts=parts,
        )
        if grads.x is not None:
            second.launcher.launch(second.grid(samples, positions), **inputs, means_ptr=means, dx_ptr=grads.x)
        add_up(samples, list(partials.values()), [getattr(grads, name) for name in summed])

    return launch
