"""Position and time embeddings. A small kernel finds each token's table rows, and a second one adds them."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...meta.common import Empty, Launch
from ...meta.embeddings import Backward, Forward, Gradients, Results
from ..common.offsets import bounds_of, check_sequences, clamp, last_up_to
from ..common.tile import load, store
from ..rows.shared.dropout import drop, keep_mask, load_seed
from ..rows.shared.inputs import dropout_numbers
from ..runtime.assertions import assert_all
from ..runtime.device import device_of
from ..runtime.launcher import Launcher, at_least
from ..runtime.layout import contiguous, with_gap
from .table_sums import Terms, prepare_table_sums
from .tiles import checkers, own_share, tile_at, tiling_of

_TILE_ELEMENTS = 2048
_PADDING_TILE_ELEMENTS = 32768  # few programs, since most find nothing to do


@triton.jit(do_not_specialize=["tokens", "batch", "positions", "boundaries", "context"])
def find_table_rows(
    offsets_ptr,
    targets_ptr,
    cache_lengths_ptr,
    boundaries_ptr,
    timestamps_ptr,
    query_times_ptr,
    table_rows_ptr,
    tokens,
    batch,
    positions,
    boundaries,
    context,
    armed,
    FROM_END: tl.constexpr,
):
    """A program has the same share of the tokens, and of the sequences and boundaries that it checks."""
    own = own_share()
    token = own
    sequence = last_up_to(token, batch + 1, offsets_ptr)
    real = (sequence < batch) & (token < tokens)
    start, end = bounds_of(offsets_ptr, sequence, batch)
    start, end = clamp(start, tokens), clamp(end, tokens)
    index, history = token - start, end - start
    if targets_ptr is not None:
        history -= clamp(tl.load(targets_ptr + sequence, real, other=0), history)
    if FROM_END:
        position = tl.where(index < context, index, tl.maximum(history - index, 0) + context)
    else:
        position = tl.minimum(index, history)
        if cache_lengths_ptr is not None:
            position += clamp(tl.load(cache_lengths_ptr + sequence, real, other=0), positions)
    TABLES: tl.constexpr = 1 if timestamps_ptr is None else 2
    tl.store(
        table_rows_ptr + token * TABLES, tl.where(real, clamp(position, positions - 1), -1), token < tokens
    )

    if timestamps_ptr is not None:
        if query_times_ptr is None:
            now = tl.load(timestamps_ptr + end - 1, real & (end > 0), other=0)
        else:
            now = tl.load(query_times_ptr + sequence, real, other=0)
        age = now - tl.load(timestamps_ptr + token, real, other=0)
        time_row = positions + last_up_to(age, boundaries + 1, boundaries_ptr - 1)
        tl.store(table_rows_ptr + token * 2 + 1, tl.where(real, time_row, -1), token < tokens)
        has_next = own + 1 < boundaries
        rises = tl.load(boundaries_ptr + own, has_next, other=0) <= tl.load(
            boundaries_ptr + own + 1, has_next, other=0
        )
        assert_all(rises, armed, "time_boundaries must not decrease")

    check_sequences(offsets_ptr, targets_ptr, cache_lengths_ptr, own, batch, tokens, armed)


@triton.jit(do_not_specialize=["tokens", "positions"])
def add_table_rows(
    x_ptr,
    x_gap,
    position_ptr,
    position_gap,
    time_ptr,
    time_gap,
    table_rows_ptr,
    seed_ptr,
    out_ptr,
    tokens,
    positions,
    alpha,
    threshold,
    scale,
    TABLES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """out = drop(alpha·x + the token's rows of the tables).

    Without the tables, that is the gradient of x. Without x too, it only writes the padding's zeros.
    """
    token, first, column = tile_at(tl.program_id(0), WIDTH, ROWS, BLOCK)
    position = tl.load(table_rows_ptr + token * TABLES, token < tokens, other=-1).to(tl.int64)
    mask = (token < tokens) & (column < WIDTH)
    x = load(x_ptr, token, column, mask, WIDTH, x_gap)
    real = position >= 0
    z = tl.where(real, x * tl.cast(alpha, tl.float32), 0.0)
    if position_ptr is not None:
        z += load(position_ptr, position, column, real & mask, WIDTH, position_gap, SHARED=True)
    if time_ptr is not None:
        time_row = tl.load(table_rows_ptr + token * 2 + 1, token < tokens, other=0).to(tl.int64) - positions
        z += load(time_ptr, time_row, column, real & mask, WIDTH, time_gap, SHARED=True)
    if x_ptr is not None:
        z = drop(z, keep_mask(load_seed(seed_ptr), token, first, threshold, 0, BLOCK), scale)
    store(out_ptr, token, column, mask & ~real if x_ptr is None else mask, WIDTH, z)


def _prepare_dropout(a: Forward | Backward) -> Callable[[Forward | Backward], dict[str, Any]]:
    numbers = dropout_numbers(a)
    return lambda a: {name: None if number is None else number(a) for name, number in numbers.items()}


def _prepare_addition(a: Forward | Backward, elements: int) -> Callable[..., None]:
    tiling, dropout_of = tiling_of(a.x.shape[1], elements, _TILE_ELEMENTS), _prepare_dropout(a)
    constants = dict(tiling.constants, TABLES=1 if a.time_weight is None else 2)
    launcher = Launcher(add_table_rows, device_of(a.x), constants=constants, warps=4)

    def add(a: Forward | Backward, table_rows: Tensor, out: Tensor, *terms: Tensor | None) -> None:
        (x, x_gap), (position, position_gap), (time, time_gap) = map(with_gap, terms)
        launcher.launch(
            (tiling.programs(out.shape[0]), 1),
            x_ptr=x,
            x_gap=x_gap,
            position_ptr=position,
            position_gap=position_gap,
            time_ptr=time,
            time_gap=time_gap,
            table_rows_ptr=table_rows,
            seed_ptr=a.seed,
            out_ptr=out,
            tokens=out.shape[0],
            positions=a.position_weight.shape[0],
            alpha=a.alpha,
            **dropout_of(a),
        )

    return add


def prepare_forward(a: Forward) -> Launch:
    find = Launcher(
        find_table_rows, device_of(a.x), constants=dict(FROM_END=a.from_end), warps=4, asserts=True
    )
    add = _prepare_addition(a, _TILE_ELEMENTS)

    def launch(a: Forward, results: Results, empty: Empty) -> None:
        tokens, batch = a.x.shape[0], a.seq_offsets.shape[0] - 1
        boundaries = 0 if a.time_boundaries is None else a.time_boundaries.shape[0]
        find.launch(
            (checkers(at_least(at_least(tokens, batch), boundaries)), 1),
            offsets_ptr=contiguous(a.seq_offsets),
            targets_ptr=contiguous(a.num_targets),
            cache_lengths_ptr=contiguous(a.cache_lengths),
            boundaries_ptr=contiguous(a.time_boundaries),
            timestamps_ptr=contiguous(a.timestamps),
            query_times_ptr=contiguous(a.query_times),
            table_rows_ptr=results.table_rows,
            tokens=tokens,
            batch=batch,
            positions=a.position_weight.shape[0],
            boundaries=boundaries,
            context=a.contextual_seq_len,
        )
        add(a, results.table_rows, results.out, a.x, a.position_weight, a.time_weight)

    return launch


def prepare_backward(a: Backward) -> Launch:
    # The position table's sums read each token once, so they can store its gradient too.
    fuses_x = a.needs.x and a.needs.position_weight
    add = _prepare_addition(a, _PADDING_TILE_ELEMENTS if fuses_x else _TILE_ELEMENTS)
    table_sums = prepare_table_sums(a.dout, tables=a.needs.position_weight + a.needs.time_weight)
    dropout_of = _prepare_dropout(a)

    def launch(a: Backward, gradients: Gradients, empty: Empty) -> None:
        table_rows = contiguous(a.table_rows)
        if gradients.x is not None:
            add(a, table_rows, gradients.x, None if fuses_x else a.dout, None, None)
        tables = ((0, gradients.position_weight), (a.position_weight.shape[0], gradients.time_weight))
        if needed := [(first_row, gradient) for first_row, gradient in tables if gradient is not None]:
            terms = Terms(
                a.dout, seed=a.seed, copy=gradients.x if fuses_x else None, alpha=a.alpha, **dropout_of(a)
            )
            table_sums(terms, table_rows, needed, empty)

    return launch
