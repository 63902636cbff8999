"""Launching group norm: a pass for sums, a small kernel for their totals, and a pass for the results."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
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
    tile: tiling.GroupTiling
    blocks: int  # of channels

    def grid(self, samples: int, positions: int) -> tuple[int, int]:
        """The positions are cut into as many parts as fill the GPU."""
        blocks, programs = samples * self.blocks, self.launcher.device.sms * self.tile.programs
        return blocks, clamp(ceil_div(positions, self.tile.step), 1, programs // at_least(blocks, 1))


def _sizes(a: Forward, device: Device) -> dict[str, Any]:
    return dict(CHANNELS=a.channels, OVERLAP=can_overlap(device))


def _prepare_passes(
    a: Forward, for_sums: tuple[Any, dict[str, Any]], for_results: tuple[Any, dict[str, Any]]
) -> Callable[[int], tuple[Pass, Pass]]:
    """What gives both passes for a number of positions. Each is a kernel, with constants of its own."""
    device, channels, is_last = device_of(a.x), a.channels, a.channels_last
    shared, itemsize, backward = (
        dict(_sizes(a, device), LAST=is_last),
        a.x.element_size(),
        isinstance(a, Backward),
    )

    def prepare(kernel: Any, own: dict[str, Any], tile: tiling.GroupTiling, starts_early: bool) -> Pass:
        constants = dict(shared, **own, BLOCK=tile.block, STEP=tile.step, STAGES=tile.stages)
        launcher = Launcher(kernel, device, constants=constants, warps=tile.warps, starts_early=starts_early)
        return Pass(launcher, tile, ceil_div(channels, tile.block))

    @functools.cache
    def passes(longest_step: int | None) -> tuple[Pass, Pass]:
        tiles = tiling.group_norm(channels, longest_step, itemsize, backward)
        return prepare(*for_sums, tiles.sums, False), prepare(
            *for_results, tiles.results, can_overlap(device)
        )

    return lambda positions: passes(None if is_last else tiling.longest_step(size_hint(positions)))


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
        sums = empty((samples, a.channels, parts, 2), torch.float64)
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
        sums, means = (
            empty((samples, a.channels, parts, 2), torch.float32),
            empty(a.stats.shape, torch.float32),
        )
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
