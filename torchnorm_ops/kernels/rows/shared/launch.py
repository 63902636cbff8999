"""Preparing a row kernel's launches: its tiling, the reduction pass and the parameters' gradients.

Besides its `inputs` and its family's constants, a kernel takes:

- `y_ptr` for the result `y`, or `dx_ptr` for the gradient of `x`;
- `rows`, which is as many as the statistics have, and WIDTH, ROWS and BLOCK;
- going backward, `sums_out_ptr` and `sums_in_ptr` for the reduction pass, STAGES, RELOAD and OVERLAP;
- going backward, REACH, which is the width rounded up to whole turns of the threads. Trimming there drops
  the turns that have no work, and costs the others nothing.

A parameter that none of these fills is an error, and so is a result that the kernel has no pointer for.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .... import fields
from ....meta.common import Empty, Launch
from ...common.add_up import prepare_add_up
from ...runtime import triton_internals
from ...runtime.device import device_of
from ...runtime.launcher import Launcher, ceil_div, clamp
from ...runtime.overlap import can_overlap
from ..tiling import rules
from ..tiling.work import Work, traffic_of
from .group_sums import empty_partials, prepare_add_up_groups
from .inputs import Inputs
from .mailboxes import empty_mailboxes


class Made(Enum):
    """How a backward kernel makes a gradient. For a sum, its pointer is to room for partial sums."""

    STORED = auto()
    STORED_WITH_GAP = auto()  # in columns of a wider tensor, so the kernel also takes `dx_gap` for x
    SUMMED = auto()  # over all rows, as for a parameter
    SUMMED_BY_GROUP = auto()  # see `group_sums.py`
    SUMMED_BY_ROW = auto()  # for an input with one value a row. Each chunk has a partial sum.
    ELSEWHERE = auto()  # by another kernel
    # These two are no input's gradient, so their parameters have no leading "d".
    COLUMN_SUMS = auto()
    RECOMPUTED = auto()  # a result of forward, stored with a gap


class Pipelined(NamedTuple):
    """What a backward kernel loads at every step besides its rows, which takes room from them."""

    reloaded: Sequence[Tensor | None] = ()  # if it is told to RELOAD
    tables: Sequence[Tensor] = ()
    table_repeats: int = 1


def rounding_to(dtype: torch.dtype, wanted: bool) -> str | None:
    """A constant for `rounded`."""
    return str(dtype).removeprefix("torch.") if wanted and dtype.itemsize < 4 else None


def prepare_row_forward(
    kernel: Any,
    inputs: Inputs,
    results: Any,
    *,
    work: Work | rules.Tiling,
    constants: dict[str, Any],
    heads: int | None = None,
    width: int | None = None,
    scratch: Sequence[str] = (),
    asserts: bool = False,
) -> Launch:
    """`results` is the op's class for them. A caller that chooses the tiling gives that as its `work`.

    A row is the input's last dimension, or one of its `heads` parts, unless `width` says otherwise.
    `scratch` names further parameters, whose values the launch takes last.
    """
    input_names, inputs_of, absent, streamed = inputs
    device, width = device_of(streamed[0]), width or int(streamed[0].shape[-1]) // (heads or 1)
    tile = rules.forward(width, work, traffic_of(streamed), device) if isinstance(work, Work) else work
    launcher = Launcher(
        kernel,
        device,
        constants=dict(constants, **absent, WIDTH=width, ROWS=tile.rows, BLOCK=tile.block),
        positional=(*input_names, "rows", *(f"{name}_ptr" for name in results._fields), *scratch),
        warps=tile.warps,
        registers=tile.registers,
        asserts=asserts,
    )
    launcher.check_filled()

    def launch(a: Any, results: Any, empty: Empty, *more: Tensor) -> None:
        rows = results.stats.shape[0]
        launcher.launch((ceil_div(rows, tile.rows), 1), *inputs_of(a), rows, *results, *more)

    return launch


def _parameter(name: str, made: Made, suffix: str) -> str:
    return f"{'' if made in (Made.COLUMN_SUMS, Made.RECOMPUTED) else 'd'}{name}_{suffix}"


def _output_parameters(kernel: Any, gradients: Mapping[str, Made]) -> list[str]:
    """Whether or not this call needs them."""
    own = [(name, made) for name, made in gradients.items() if made is not Made.ELSEWHERE]
    pointers, gaps = [[_parameter(*one, suffix) for one in own] for suffix in ("ptr", "gap")]
    return pointers + [gap for gap in gaps if gap in triton_internals.parameter_names(kernel)]


def prepare_row_backward(
    kernel: Any,
    inputs: Inputs,
    a: Any,
    *,
    gradients: Mapping[str, Made],
    work: Work | rules.Tiling,
    constants: dict[str, Any],
    pipelined: Pipelined,
    heads: int | None = None,
    width: int | None = None,
    norms: int = 1,
) -> Launch:
    """`gradients` has each of the op's results. The reduction pass leaves two sums for each norm."""
    if odd := set(gradients) ^ set(a.needs._fields):
        raise TypeError(
            f"the gradients of {triton_internals.name_of(kernel)} differ from the op's in {sorted(odd)}"
        )

    def needed(*ways: Made) -> list[str]:
        return [name for name, made in gradients.items() if made in ways and getattr(a.needs, name)]

    gapped = needed(Made.STORED_WITH_GAP, Made.RECOMPUTED)
    stored = needed(Made.STORED) + gapped
    summed, by_group = needed(Made.SUMMED), needed(Made.SUMMED_BY_GROUP)
    by_row, by_column = needed(Made.SUMMED_BY_ROW), needed(Made.COLUMN_SUMS)
    stored_of, gapped_of, totals_of, group_totals_of, row_totals_of, column_totals_of = map(
        fields.attributes, (stored, gapped, summed, by_group, by_row, by_column)
    )
    written = (*stored, *summed, *by_group, *by_row, *by_column)
    outputs = [_parameter(name, gradients[name], "ptr") for name in written]
    outputs += [_parameter(name, gradients[name], "gap") for name in gapped]

    input_names, inputs_of, absent, streamed = inputs
    device, width = device_of(streamed[0]), width or int(streamed[0].shape[-1]) // (heads or 1)
    tile = (
        rules.backward(width, work, traffic_of(streamed, *pipelined), device)
        if isinstance(work, Work)
        else work
    )
    # Programs come in sets of one for each head, so that a row of a tile keeps its head, and its sum.
    chunks, set_size = ceil_div(width, tile.block), heads or 1
    rows_a_set, most_sets = tile.rows * set_size, device.sms * tile.programs // (chunks * set_size)
    input_width, kept_rows = width * set_size, tile.rows if heads else 1
    parameter_size = int(getattr(a, summed[0]).numel()) if summed else width
    # A parameter with one value for each head gets a partial sum from each chunk, and not each column.
    partials_a_set = kept_rows * (chunks if parameter_size == heads else input_width // parameter_size)

    overlap = can_overlap(device)
    add_up = prepare_add_up(device, parameter_size, len(summed), overlap)
    add_up_columns = prepare_add_up(device, input_width, len(by_column), overlap)
    add_up_groups = prepare_add_up_groups(device, width, tile.rows, len(by_group), overlap)

    turn = tile.warps * rules.WARP_COLUMNS if chunks == 1 else tile.block
    constants = dict(
        constants,
        **absent,
        WIDTH=width,
        ROWS=tile.rows,
        BLOCK=tile.block,
        REACH=ceil_div(width, turn) * turn,
        STAGES=tile.stages,
        RELOAD=tile.reload,
    )

    def prepare_pass(*filled: str, overlaps: bool) -> Launcher:
        optional = ("sums_out_ptr", "sums_in_ptr", *_output_parameters(kernel, gradients))
        launcher = Launcher(
            kernel,
            device,
            constants=dict(constants, OVERLAP=overlaps)
            | {name: None for name in optional if name not in filled},
            positional=(*input_names, "rows", *filled),
            warps=tile.warps,
            registers=rules.register_share(tile),
        )
        launcher.check_filled()
        return launcher

    reduction_pass = prepare_pass("sums_out_ptr", overlaps=False)
    main_pass = prepare_pass("sums_in_ptr", *outputs, overlaps=overlap)

    def launch(a: Any, grads: Any, empty: Empty) -> None:
        inputs, rows = inputs_of(a), a.stats.shape[0]
        # With fewer than 2, a compiled graph would guard on whether there are 0, 1 or more.
        sets = clamp(ceil_div(rows, rows_a_set), 2, most_sets)
        grid, partial_rows, sums = (sets * set_size, chunks), sets * partials_a_set, None
        if tile.in_teams:
            grid, sums = (chunks, sets), empty_mailboxes(empty, rows)
        elif chunks > 1 and not tile.paired:
            sums = empty((rows, norms, chunks, 2), torch.float32)
            reduction_pass.launch(grid, *inputs, rows, sums)
        # Most calls need few kinds, and an empty comprehension still takes host time.
        partials = [empty((partial_rows, parameter_size), torch.float32) for _ in summed]
        of_groups = (
            [empty_partials(totals, grid[0], empty) for totals in group_totals_of(grads)] if by_group else ()
        )
        of_rows = [empty((rows, chunks), torch.float32) for _ in by_row] if by_row else ()
        of_columns = (
            [empty((sets * kept_rows, input_width), torch.float32) for _ in by_column] if by_column else ()
        )
        gaps = [grad.stride(0) - grad.shape[1] for grad in gapped_of(grads)] if gapped else ()
        main_pass.launch(
            grid, *inputs, rows, sums, *stored_of(grads), *partials, *of_groups, *of_rows, *of_columns, *gaps
        )
        add_up(partial_rows, partials, totals_of(grads))
        if by_group:
            add_up_groups(rows, grid[0], of_groups, group_totals_of(grads))
        if by_row:
            for total, of_chunks in zip(row_totals_of(grads), of_rows, strict=True):
                total.copy_(of_chunks.sum(1).view(total.shape))
        if by_column:
            add_up_columns(sets * kept_rows, of_columns, column_totals_of(grads))

    return launch
