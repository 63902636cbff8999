"""Launching the attention kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .... import internals
from ....meta.common import Empty, Launch
from ....meta.hstu.attention import Backward, Forward, Gradients, Results
from ....meta.hstu.bias import has_bias
from ....meta.hstu.paged import Attend, is_serving
from ...runtime.device import Device, device_of
from ...runtime.launcher import check_written
from ..bias.table_gradients import attention_table_gradients
from ..bias.tables import BiasTables
from ..tile.projection import NO_PROJECTION, add_up, projection_arguments
from ..work import tiling
from .backward import attention_backward
from .forward import attention_forward
from .pages import hides_pages, page_arguments
from .parts import PartSums
from .strides import Heads, Strides
from .variants import AttentionKernel, head_size


def mean_length(a: Forward, of_keys: bool = False) -> int:
    """Only a guess when it is traced, so a compiled graph keeps its first tiling and does not recompile."""
    rows, batch = (a.k if of_keys else a.q).shape[0], a.seq_offsets.shape[0] - 1
    if type(rows) is not int or type(batch) is not int:
        rows, batch = internals.size_hint(rows), internals.size_hint(batch)
    return rows // batch if batch > 0 else rows


def forward_class(a: Forward, device: Device) -> str:
    mean, (tokens, heads, _) = mean_length(a), a.q.shape
    if is_serving(a):
        return tiling.serving_class(mean)
    is_small = a.causal and tiling.is_small_batch(mean, internals.size_hint(tokens * heads), device)
    return "few queries" if is_small else tiling.length_class(mean)


def prepare_forward(a: Forward) -> Launch:
    clears = hides_pages(a)
    kernel = AttentionKernel(
        attention_forward, a, tiling.forward, ("q", "k", "v", "out"), takes_turns=clears, CLEARS=clears
    )
    describe, qk_size, v_size = Strides().describe, int(a.q.shape[2]), int(a.v.shape[2])
    tables, part_sums = BiasTables(a, kernel.device), PartSums(kernel.device, v_size)
    has_tables = has_bias(a) or isinstance(a, Attend)

    def launch(a: Forward, results: Results, empty: Empty) -> None:
        heads = internals.fixed_size(a.q.shape[1])
        tiled = kernel.tiled(a, forward_class(a, kernel.device), heads)
        most_parts = tiled.planner.most_parts
        tensors = describe((a.q, a.k, a.v, results.out), heads, sizes=(qk_size, qk_size, v_size, v_size))
        plan, others = tiled.plan(a, empty)
        if has_tables:
            others |= tables.fill(a, empty) | page_arguments(a)
        if most_parts:
            others["parts_ptr"] = part_sums.allocate(most_parts, heads, tiled.tile.block, empty)
        kernel.launch(a, plan.entries, tiled, tensors, **others)
        if most_parts:
            part_sums.add_up(others["parts_ptr"], plan, out=tensors[-1])

    return launch


class _Shared(NamedTuple):
    """What backward's two kernels both take."""

    heads: int
    lengths: str
    inputs: list[Heads]
    tables: dict[str, Any]


_INPUTS = ("q", "k", "v", "dout")
Describe = Callable[[Sequence[Tensor | None], int, Sequence[int]], list[Heads]]
BackwardStep = Callable[[Backward, Gradients, Empty, _Shared], None]


def _prepare_qkv_gradients(a: Backward, describe: Describe, names: str) -> BackwardStep:
    """Those of the named inputs, which share a plan."""
    of_keys = names != "q"
    kernel = AttentionKernel(
        attention_backward, a, tiling.backward, (*_INPUTS, "dq", "dk", "dv"), of_keys, LAST_ROWS=a.cached
    )
    qk_size, v_size, is_projected = int(a.q.shape[2]), int(a.v.shape[2]), names[0] in a.projected
    launches = [names] if head_size(a) <= 128 else list(names)  # registers cannot hold two larger heads' sums

    def launch(a: Backward, grads: Gradients, empty: Empty, shared: _Shared) -> None:
        tiled = kernel.tiled(a, shared.lengths, shared.heads)
        (plan, _), lists = tiled.plan(a, empty)
        projection = NO_PROJECTION
        if is_projected:
            projection = projection_arguments(a.before_silu, grads.gradient_sums, plan.shape[0], empty)
        for served in launches:
            results = [getattr(grads, name) if name in served else None for name in "qkv"]
            outputs = describe(results, shared.heads, (qk_size, qk_size, v_size))
            tensors = shared.inputs + outputs
            kernel.launch(a, plan, tiled, tensors, **lists, **shared.tables, **projection)
        add_up(projection["partials_ptr"], grads.gradient_sums, kernel.device)

    return launch


def _prepare_table_gradients(a: Backward) -> BackwardStep:
    kernels = [
        AttentionKernel(
            attention_table_gradients,
            a,
            tiling.table_gradients,
            _INPUTS,
            takes_turns=True,
            SEARCH=search,
            LAST_ROWS=a.cached,
        )
        for search in ([False] if a.time_bias is None else [False, True])
    ]
    kernel = kernels[0]

    def launch(a: Backward, grads: Gradients, empty: Empty, shared: _Shared) -> None:
        tiled = kernel.tiled(a, shared.lengths, shared.heads)
        (plan, _), lists = tiled.plan(a, empty)
        slots = plan.shape[0]
        grid = tiling.table_gradients_grid(slots, kernel.device)
        programs = grid[0] * grid[1]
        dposition, dtime = [
            None if grad is None else empty((programs, grad.shape[0]), torch.float32)
            for grad in (grads.position_bias, grads.time_bias)
        ]
        by_thread = None
        if dtime is not None and kernel.device.nvidia:
            by_thread = empty((*dtime.shape, 32 * tiled.tile.warps), torch.float32)
        sums = dict(dposition_ptr=dposition, dtime_ptr=dtime, dtime_by_thread_ptr=by_thread)
        others = dict(lists, **shared.tables, **sums, slots=slots)
        for either in kernels:
            either.launch(a, plan, tiled, shared.inputs, grid, **others)
        add_up(dposition, grads.position_bias, kernel.device)
        add_up(dtime, grads.time_bias, kernel.device)

    return launch


def prepare_backward(a: Backward) -> Launch:
    check_written(
        "attention_backward", a.needs, ("q", "k", "v", "gradient_sums", "position_bias", "time_bias")
    )
    describe, qk_size, v_size = Strides().describe, int(a.q.shape[2]), int(a.v.shape[2])
    tables, steps = BiasTables(a, device_of(a.q)), []
    for alike in ("kv", "q") if a.cached else ("qkv",):
        if names := "".join(name for name in alike if getattr(a.needs, name)):
            steps.append(_prepare_qkv_gradients(a, describe, names))
    if a.trains_a_table:
        steps.append(_prepare_table_gradients(a))

    def launch(a: Backward, grads: Gradients, empty: Empty) -> None:
        heads = internals.fixed_size(a.q.shape[1])
        inputs = describe((a.q, a.k, a.v, a.dout), heads, sizes=(qk_size, qk_size, v_size, v_size))
        shared = _Shared(heads, tiling.length_class(mean_length(a)), inputs, tables.fill(a, empty))
        for step in steps:
            step(a, grads, empty, shared)

    return launch
