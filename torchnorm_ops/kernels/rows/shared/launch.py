"""Preparing a row kernel's launches: its tiling, the reduction pass and the parameters' gradients.

Besides its `inputs` and its family's constants, a kernel takes:

- `y_ptr` for the result `y`, or `dx_ptr` for the gradient of `x`;
- `rows`, which is as many as the statistics have, and WIDTH, ROWS and BLOCK;
- going backward, `sums_out_ptr` and `sums_in_ptr` for the reduction pass, STAGES, RELOAD and OVERLAP;
- going backward, REACH, which is the width rounded up to whole turns of the threads. Trimming there drops
  the turns that have no work, and costs the others nothing.

Any other pointer or gap, which serves another op than this one, is None.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .... import fields
from ....meta.common import Empty, Launch, dropout_constants
from ...runtime import triton_internals
from ...runtime.device import device_of
from ...runtime.launcher import Launcher, ceil_div, clamp
from ...runtime.overlap import can_overlap
from ..tiling import rules
from ..tiling.work import Work, traffic_of
from .group_sums import empty_partials, prepare_add_up_groups
from .inputs import Sizes, match_inputs
from .partial_sums import prepare_add_up


def dropout_arguments(seed: Tensor | None, p: float) -> dict[str, Any]:
    threshold, scale = (None, None) if seed is None else dropout_constants(p)
    return dict(threshold=threshold or None, scale=scale)


def rounding_to(dtype: torch.dtype, wanted: bool) -> str | None:
    """A constant for `rounded`."""
    return str(dtype).removeprefix("torch.") if wanted and dtype.itemsize < 4 else None


def _launcher(
    kernel: Any, *args: Any, constants: dict[str, Any], positional: Sequence[str], **options: Any
) -> Launcher:
    names = [name for name in triton_internals.parameter_names(kernel) if name not in positional]
    unused = dict.fromkeys(name for name in names if name.endswith(("_ptr", "_gap")))
    return Launcher(kernel, *args, constants=unused | constants, positional=positional, **options)


def prepare_row_forward(
    kernel: Any,
    a: Any,
    results: Any,
    *,
    work: Work,
    constants: dict[str, Any],
    heads: int | None = None,
    width: int | None = None,
    cached: Sequence[str] = (),
    sizes: Sizes | None = None,
    scratch: Sequence[str] = (),
    asserts: bool = False,
) -> Launch:
    """`results` is the op's class for them.

    A row is the input's last dimension, or one of its `heads` parts, unless `width` says otherwise. The
    tiling takes no account of the inputs that `cached` names, such as those that many rows share.
    `scratch` names further parameters, whose values the launch takes last.
    """
    input_names, inputs_of, input_constants, streamed = match_inputs(kernel, a, sizes or {}, cached)
    device, width = device_of(streamed[0]), width or int(streamed[0].shape[-1]) // (heads or 1)
    tile = rules.forward(width, work, traffic_of(streamed), device)
    constants = dict(constants, **input_constants, WIDTH=width, ROWS=tile.rows, BLOCK=tile.block)
    positional = (*input_names, "rows", *(f"{name}_ptr" for name in results._fields), *scratch)
    launcher = _launcher(
        kernel,
        device,
        constants=constants,
        positional=positional,
        warps=tile.warps,
        registers=tile.registers,
        asserts=asserts,
    )

    def launch(a: Any, results: Any, empty: Empty, *more: Tensor) -> None:
        rows = results.stats.shape[0]
        launcher.launch((ceil_div(rows, tile.rows), 1), *inputs_of(a), rows, *results, *more)

    return launch


def prepare_row_backward(
    kernel: Any,
    a: Any,
    *,
    work: Work,
    constants: dict[str, Any],
    summed: Sequence[str],
    summed_by_group: Sequence[str] = (),
    summed_by_row: str = "",
    column_sums: str = "",
    gapped: Sequence[str] = (),
    left_out: Sequence[str] = (),
    reloaded: Sequence[Tensor | None] = (),
    tables: Sequence[Tensor] = (),
    table_repeats: int = 1,
    heads: int | None = None,
    width: int | None = None,
    parameter_size: int | None = None,
    norms: int = 1,
    cached: Sequence[str] = (),
    sizes: Sizes | None = None,
) -> Launch:
    """`summed` names the parameters. In place of their gradients, the kernel gets room for partial sums.

    Each has a value a column, or with `heads` a value a head, unless `parameter_size` says otherwise.
    `summed_by_group` names the inputs whose gradients go through `group_sums.py`. `summed_by_row` names
    one with a value a row, which gets room for a sum for each chunk. `column_sums` names a result with a sum
    for each column of the input. `gapped` names the gradients that may have gaps, and `left_out` those that
    another kernel gives.

    The kernel's pipeline loads the `tables` at every step, and the `reloaded` too if told to RELOAD. Its
    reduction pass leaves a pair of sums for each of its `norms`.
    """
    input_names, inputs_of, input_constants, streamed = match_inputs(kernel, a, sizes or {}, cached)
    device, width = device_of(streamed[0]), width or int(streamed[0].shape[-1]) // (heads or 1)
    tile = rules.backward(width, work, traffic_of(streamed, reloaded, tables, table_repeats), device)
    # Programs come in teams of one for each head, so that a row of a tile keeps its head, and its sum.
    chunks, team_size = ceil_div(width, tile.block), heads or 1
    if heads and not parameter_size:
        parameter_size, partials_a_team = heads, tile.rows * chunks
    else:
        parameter_size = parameter_size or width
        partials_a_team = (heads * tile.rows if heads else 1) * width // parameter_size
    rows_a_team, most_teams = tile.rows * team_size, device.sms * tile.programs // (chunks * team_size)

    summed = [name for name in summed if getattr(a.needs, name)]
    by_group = [name for name in summed_by_group if getattr(a.needs, name)]
    others = (*summed, *by_group, summed_by_row, column_sums, *left_out)
    written = [name for name in a.needs._fields if name not in others]
    gapped = [name for name in gapped if getattr(a.needs, name)]
    written_of, totals_of, group_totals_of = [
        fields.of_named_tuple(type(a.needs), names) for names in (written, summed, by_group)
    ]
    outputs = [f"d{name}_ptr" for name in (*written, *summed, *by_group)]
    sums_columns, input_width = getattr(a.needs, column_sums, False), width * team_size
    sums_rows = getattr(a.needs, summed_by_row, False)
    extras = [f"d{name}_gap" for name in gapped]
    extras += [f"d{summed_by_row}_ptr"] * sums_rows + [f"{column_sums}_ptr"] * sums_columns
    overlap = can_overlap(device)
    add_up = prepare_add_up(device, parameter_size, len(summed), overlap)
    add_up_columns = prepare_add_up(device, input_width, 1, overlap)
    add_up_groups = prepare_add_up_groups(device, width, tile.rows, len(by_group), overlap)

    turn = tile.warps * rules.WARP_COLUMNS if chunks == 1 else tile.block
    constants = dict(
        constants,
        **input_constants,
        WIDTH=width,
        ROWS=tile.rows,
        BLOCK=tile.block,
        REACH=ceil_div(width, turn) * turn,
        STAGES=tile.stages,
        RELOAD=tile.reload,
    )
    launcher = functools.partial(
        _launcher, kernel, device, warps=tile.warps, registers=rules.register_share(tile)
    )
    reduction_pass = launcher(
        constants=dict(constants, OVERLAP=False),
        positional=(*input_names, "rows", "sums_out_ptr"),
    )
    main_pass = launcher(
        constants=dict(constants, OVERLAP=overlap),
        positional=(*input_names, "rows", "sums_in_ptr", *outputs, *extras),
    )

    def launch(a: Any, grads: Any, empty: Empty) -> None:
        inputs, rows = inputs_of(a), a.stats.shape[0]
        # With fewer than 2, a compiled graph would guard on whether there are 0, 1 or more.
        teams = clamp(ceil_div(rows, rows_a_team), 2, most_teams)
        grid, partial_rows, sums = (teams * team_size, chunks), teams * partials_a_team, None
        if chunks > 1 and not tile.paired:
            sums = empty((rows, norms, chunks, 2), torch.float32)
            reduction_pass.launch(grid, *inputs, rows, sums)
        partials = [empty((partial_rows, parameter_size), torch.float32) for _ in summed]
        group_partials = (
            [empty_partials(totals, grid[0], empty) for totals in group_totals_of(grads)] if by_group else ()
        )
        extras = [getattr(grads, name).stride(0) - input_width for name in gapped]
        if sums_rows:
            extras.append(chunk_sums := empty((rows, chunks), torch.float32))
        if sums_columns:
            extras.append(empty((teams * (tile.rows if heads else 1), input_width), torch.float32))
        main_pass.launch(grid, *inputs, rows, sums, *written_of(grads), *partials, *group_partials, *extras)
        add_up(partial_rows, partials, totals_of(grads))
        if by_group:
            add_up_groups(rows, grid[0], group_partials, group_totals_of(grads))
        if sums_rows:
            row_sums = getattr(grads, summed_by_row)
            row_sums.copy_(chunk_sums.sum(1).view(row_sums.shape))
        if sums_columns:
            add_up_columns(extras[-1].shape[0], extras[-1:], [getattr(grads, column_sums)])

    return launch
