"""A table's gradient: for each of its rows, the sum over the entries that looked it up, in a fixed order.

A stable sort makes a run of each row's entries, and one program adds up a run. One row may have nearly all
the entries, so earlier launches add up each aligned *piece* of FAN entries that lies within a run, and then
each such piece of FAN pieces. A run is then a few entries, a few small pieces and a few large ones.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...meta.common import Empty
from ..common.tile import load, store, tile_columns
from ..rows.shared.dropout import drop, keep_mask, load_seed
from ..runtime.device import device_of
from ..runtime.launcher import Launcher, at_least
from ..runtime.layout import with_gap
from .tiles import tiling_of_sums

FAN = tl.constexpr(64)


@triton.jit
def outside_pieces(start, end, HAS_PIECES: tl.constexpr):
    """The pieces within a run, the number of its items ahead of them, and the number outside them."""
    if HAS_PIECES:
        low = tl.minimum(tl.cdiv(start, FAN) * FAN, end)
        high = tl.maximum(end // FAN * FAN, low)
    else:
        low, high = end, end
    return low // FAN, high // FAN, low - start, (end - start) - (high - low)


@triton.jit
def items_at(step, start, end, ahead, count, ROWS: tl.constexpr):
    """A tile of the items outside the pieces, and which of them exist."""
    index = step + tl.arange(0, ROWS)[:, None]
    return index + tl.where(index < ahead, start, end - count), index < count


@triton.jit(do_not_specialize=["per_token", "first_key", "count"])
def add_up_runs(
    source_ptr,
    source_gap,
    weights_ptr,
    decays_ptr,
    table_ptr,
    table_gap,
    seed_ptr,
    threshold,
    scale,
    copy_ptr,
    alpha,
    keys_ptr,
    order_ptr,
    starts_ptr,
    small_ptr,
    large_ptr,
    sums_ptr,
    per_token,
    first_key,
    count,
    LEVEL: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """sums[run] = Σ weights[entry]·drop(source[entry's token]) − decays[entry]·table[key], for `count` runs.

    LEVEL 0 adds up small pieces, 1 large pieces, and 2 the runs of the keys from `first_key` on.
    On the way, each token's first entry stores copy[token] = alpha·drop(source[token]).
    """
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    # Backwards, since a table's last row takes all that is out of range, and often has the longest run.
    run, first = count - 1 - tl.program_id(0) // CHUNKS, tl.program_id(0) % CHUNKS * BLOCK
    if run < 0:
        return
    if LEVEL == 2:
        key = first_key + run
        start, end = tl.load(starts_ptr + key), tl.load(starts_ptr + key + 1)
    else:
        SIZE: tl.constexpr = FAN * FAN if LEVEL else FAN
        start = run * SIZE
        end, key = start + SIZE, tl.load(keys_ptr + start)
        if (key < 0) | (key != tl.load(keys_ptr + end - 1)):
            return

    column, own = tile_columns(first, ROWS, BLOCK), first + tl.arange(0, BLOCK)[None, :]
    sums, decay, seed = tl.zeros((1, BLOCK), tl.float32), 0.0, load_seed(seed_ptr)
    low, high, ahead, items = outside_pieces(start, end, LEVEL > 0)
    for step in range(0, items, ROWS):
        place, given = items_at(step, start, end, ahead, items, ROWS)
        entry = tl.load(order_ptr + place, given, other=0).to(tl.uint32)
        token = (entry // tl.cast(per_token, tl.uint32)).to(tl.int64)
        mask = given & (column < WIDTH)
        terms = load(source_ptr, token, column, mask, WIDTH, source_gap)
        if seed_ptr is not None:
            terms = drop(terms, keep_mask(seed, token, first, threshold, 0, BLOCK), scale)
        if copy_ptr is not None:
            is_first = token * per_token == entry
            store(copy_ptr, token, column, mask & is_first, WIDTH, terms * tl.cast(alpha, tl.float32))
        if weights_ptr is not None:
            terms *= tl.load(weights_ptr + entry, given, other=0.0)
        if decays_ptr is not None:
            decay += tl.sum(tl.load(decays_ptr + entry, given, other=0.0))
        sums += tl.sum(terms, 0, keep_dims=True)
    if decays_ptr is not None:
        sums -= decay * load(table_ptr, key.to(tl.int64), own, (items > 0) & (own < WIDTH), WIDTH, table_gap)

    for level in tl.static_range(LEVEL):
        start, end = low, high
        low, high, ahead, items = outside_pieces(start, end, level + 1 < LEVEL)
        for step in range(0, items, ROWS):
            piece, given = items_at(step, start, end, ahead, items, ROWS)
            mask = given & (column < WIDTH)
            terms = load(large_ptr if level else small_ptr, piece.to(tl.int64), column, mask, WIDTH)
            sums += tl.sum(terms, 0, keep_dims=True)
    store(sums_ptr, run.to(tl.int64), own, own < WIDTH, WIDTH, sums)


class Terms(NamedTuple):
    """What the entries add to their rows. An entry's token is its row of `table_rows`."""

    source: Tensor  # [T, D]
    weights: Tensor | None = None  # like `table_rows`
    decays: Tensor | None = None  # the same
    table: Tensor | None = None  # goes with the decays
    seed: Tensor | None = None
    threshold: int | None = None
    scale: float | None = None
    copy: Tensor | None = None  # like the source. Its padding is not written.
    alpha: float | None = None

    def arguments(self) -> dict[str, Any]:
        source, source_gap = with_gap(self.source)
        table, table_gap = with_gap(self.table)
        return dict(
            source_ptr=source,
            source_gap=source_gap,
            weights_ptr=self.weights,
            decays_ptr=self.decays,
            table_ptr=table,
            table_gap=table_gap,
            seed_ptr=self.seed,
            threshold=self.threshold,
            scale=self.scale,
            copy_ptr=self.copy,
            alpha=self.alpha,
        )


# Takes the terms, each entry's row or -1, each table's first row and gradient, and a source of scratch.
TableSums = Callable[[Terms, Tensor, Sequence[tuple[int, Tensor]], Empty], None]


def prepare_table_sums(source: Tensor, tables: int) -> TableSums:
    """For that many tables, whose rows are numbered as if they lay end to end."""
    tiling, device = tiling_of_sums(source.shape[1]), device_of(source)
    launchers = [
        Launcher(add_up_runs, device, constants=dict(tiling.constants, LEVEL=level), warps=1)
        for level in (0, 1, *[2] * tables)
    ]

    def table_sums(
        terms: Terms, table_rows: Tensor, gradients: Sequence[tuple[int, Tensor]], empty: Empty
    ) -> None:
        keys, order = torch.sort(table_rows.view(-1), stable=True)
        first_key, last = gradients[-1]
        all_keys = torch.arange(first_key + last.shape[0] + 1, dtype=keys.dtype, device=keys.device)
        shared = dict(terms.arguments(), keys_ptr=keys, order_ptr=order, per_token=table_rows.shape[1])
        shared |= dict(
            starts_ptr=torch.searchsorted(keys, all_keys, out_int32=True), small_ptr=None, large_ptr=None
        )

        def launch(launcher: Launcher, first_key: int, sums: Tensor, count: int) -> None:
            grid = (at_least(count * tiling.chunks, 1), 1)
            launcher.launch(grid, sums_ptr=sums, first_key=first_key, count=count, **shared)

        count = keys.shape[0]
        for launcher, name in zip(launchers, ("small_ptr", "large_ptr"), strict=False):
            count //= FAN.value
            # Two more, so that a compiler need not ask whether there are 0 or 1.
            launch(launcher, 0, pieces := empty((count + 2, tiling.width), torch.float32), count)
            shared[name] = pieces
        for launcher, (first_key, gradient) in zip(launchers[2:], gradients, strict=True):
            launch(launcher, first_key, gradient, gradient.shape[0])

    return table_sums
