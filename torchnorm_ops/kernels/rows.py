"""Launching a row kernel: its tiling, the survey of wide lines, and the parameters' gradients.

A row kernel takes: inputs, outputs; the number of lines, other integers; floats; other constants, WIDTH,
LINES, BLOCK. A backward one takes partial sums, survey_out and survey_in after its outputs, and
STAGES, RELOAD and OVERLAP last.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import internals
from ..meta.common import Results, dropout_constants
from . import device, launcher, partials, row_tiling
from .launcher import ceil_div


class Call(NamedTuple):
    kernel: Any
    like: Tensor
    lines: int
    width: int
    arrays: tuple[int, int]  # float32 values held at once for each element, forward and backward
    streamed: Sequence[Tensor | None]  # inputs with a value for each element
    small: Sequence[Tensor | None]  # the other inputs
    integers: Sequence[int | None] = ()
    floats: Sequence[float | None] = ()
    constants: tuple[Any, ...] = ()
    heads: int | None = None  # lines to a row, if parameters have one value a head
    masks: int = 0
    indirect: bool = False  # whether an index says which row to load
    held: Results = ()  # the parameters that backward loads again if told to RELOAD


def dropout_arguments(seed: Tensor | None, p: float) -> tuple[int | None, float | None]:
    """The threshold and the scale, or None for both when dropout is off."""
    return (None, None) if seed is None else dropout_constants(p)


def _stream(
    call: Call, arrays: int, held: Results = ()
) -> tuple[list[Tensor | None], list[int | None], row_tiling.Work]:
    """The streamed inputs as rows, their gaps, and the work that they make."""
    tensors, gaps = zip(*map(launcher.as_rows, call.streamed), strict=True)
    streamed, parameters = [[t for t in group if t is not None] for group in (call.streamed, held)]
    row = call.width * (call.heads or 1)
    work = row_tiling.Work(
        arrays,
        sum(tensor.element_size() * (int(tensor.shape[-1]) // row) for tensor in streamed),
        sum(tensor.element_size() for tensor in parameters),
        any(tensor.element_size() > 2 for tensor in streamed + parameters),
        call.masks,
        call.indirect,
    )
    return list(tensors), list(gaps), work


def _run(
    call: Call, streamed: list[Any], gaps: list[int | None], written: Results, grid: tuple[int, int],
    tiling: row_tiling.Tiling, *last_constants: int,
) -> None:  # fmt: skip
    small = [None if t is None else t.contiguous() for t in call.small]
    launcher.run(launcher.Launch(
        call.kernel, call.like, grid, (*streamed, *small, *written), (call.lines, *gaps, *call.integers),
        call.floats, (*call.constants, call.width, tiling.lines, tiling.block, *last_constants), tiling.warps,
    ))  # fmt: skip


def forward(call: Call, outputs: Results) -> None:
    streamed, gaps, work = _stream(call, call.arrays[0])
    tiling = row_tiling.forward(call.width, work, device.describe(call.like.device))
    _run(call, streamed, gaps, outputs, (ceil_div(call.lines, tiling.lines), 1), tiling)


def backward(call: Call, outputs: Results, parameter_grads: Results) -> None:
    streamed, gaps, work = _stream(call, call.arrays[1], call.held)
    gpu = device.describe(call.like.device)
    tiling = row_tiling.backward(call.width, work, gpu)
    # With a parameter a head, programs step by whole rows: each line of a tile keeps its head, and its sum.
    heads, chunks = call.heads or 1, ceil_div(call.width, tiling.block)
    teams: Any = torch.sym_min(ceil_div(call.lines, tiling.lines * heads), tiling.programs // heads)
    teams = torch.sym_max(teams, 2)  # or a compiled graph would guard on whether it is 0, 1 or more
    partial_rows = teams * (tiling.lines * chunks if call.heads else 1)
    sums = [
        None if grad is None else launcher.scratch(grad, partial_rows, grad.shape[0])
        for grad in parameter_grads
    ]
    written, grid, survey = (*outputs, *sums), (teams * heads, chunks), None
    pipeline = (tiling.stages, tiling.reload)
    # Inductor cannot analyze the instructions that an overlap needs.
    overlap = gpu.nvidia and gpu.hopper and not internals.is_traced(call.like)
    if chunks > 1:
        survey = launcher.scratch(call.like, call.lines, chunks, 2)
        _run(call, streamed, gaps, (*[None] * len(written), survey, None), grid, tiling, *pipeline, False)
    _run(call, streamed, gaps, (*written, None, survey), grid, tiling, *pipeline, overlap)
    pairs = [(s, g) for s, g in zip(sums, parameter_grads, strict=True) if s is not None and g is not None]
    partials.add_up(pairs, overlap)
