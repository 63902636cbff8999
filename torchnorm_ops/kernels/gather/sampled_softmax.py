"""Sampled softmax. The rows of the table go straight from memory into their dot products.

Only a few numbers are stored for each entry, and small kernels do the softmax on those.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from ...meta.common import Empty, Launch
from ...meta.sampled_softmax import Backward, Forward, Gradients, Results
from ..common.tile import load, row_sum, store, tile_columns, tile_rows
from ..runtime.assertions import assert_all
from ..runtime.device import device_of
from ..runtime.launcher import Launcher, ceil_div
from ..runtime.layout import contiguous, with_gap
from .table_sums import Terms, prepare_table_sums
from .tiles import tiling_of_sums

# The small kernels' tile.
TOKENS = tl.constexpr(8)
ENTRIES = tl.constexpr(64)

_SPAN = 48  # entries for each program, so that few tokens with many negatives still fill the GPU


@triton.jit
def entries_at(token, first, tokens, per_token):
    """A tile's places among all the entries, its places among a token's, and which exist."""
    index = first + tl.arange(0, ENTRIES)[None, :]
    return token * per_token + index, index, (token < tokens) & (index < per_token)


@triton.jit(do_not_specialize=["tokens", "per_token", "table_size"])
def choose_entries(positives_ptr, negatives_ptr, table_rows_ptr, tokens, per_token, table_size, armed):
    token = tile_rows(tl.program_id(0), TOKENS)
    positive = tl.load(positives_ptr + token, token < tokens, other=-1)
    assert_all(
        (positive >= -1) & (positive < table_size), armed, "positives must name a row of table, or be -1"
    )
    for first in range(0, per_token, ENTRIES):
        entry, index, given = entries_at(token, first, tokens, per_token)
        is_negative = given & (index > 0) & (positive >= 0)
        row = tl.where(is_negative, tl.load(negatives_ptr + entry - token - 1, is_negative), positive)
        exists = (row >= 0) & (row < table_size)
        assert_all(~is_negative | exists, armed, "negatives must name a row of table")
        tl.store(
            table_rows_ptr + entry, tl.where(exists & ((index == 0) | (row != positive)), row, -1), given
        )


@triton.jit(do_not_specialize=["per_token"])
def sampled_logits(
    queries_ptr,
    queries_gap,
    table_ptr,
    table_gap,
    table_rows_ptr,
    logits_ptr,
    norms_ptr,
    per_token,
    temperature,
    eps,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Of one span of a token's entries. An entry that does not count gets -inf."""
    spans = tl.cdiv(per_token, SPAN)
    token, start = (tl.program_id(0) // spans).to(tl.int64), tl.program_id(0) % spans * SPAN
    end = tl.minimum(start + SPAN, per_token)
    for step in range(start, end, ROWS):
        index = step + tl.arange(0, ROWS)[:, None]
        entry = token * per_token + index
        row = tl.load(table_rows_ptr + entry, index < end, other=-1).to(tl.int64)
        dots, squares = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.float32)
        for first in range(0, WIDTH, BLOCK):
            column, own = tile_columns(first, ROWS, BLOCK), first + tl.arange(0, BLOCK)[None, :]
            items = load(table_ptr, row, column, (row >= 0) & (column < WIDTH), WIDTH, table_gap)
            dots += row_sum(items * load(queries_ptr, token, own, own < WIDTH, WIDTH, queries_gap))
            if norms_ptr is not None:
                squares += row_sum(items * items)
        divisor = tl.cast(temperature, tl.float32)
        if norms_ptr is not None:
            norm = tl.sqrt(squares)
            tl.store(norms_ptr + entry, norm, index < end)
            divisor *= tl.maximum(norm, tl.cast(eps, tl.float32))
        tl.store(logits_ptr + entry, tl.where(row >= 0, dots / divisor, float("-inf")), index < end)


@triton.jit
def softmax_statistics(logits_ptr, token, tokens, per_token):
    """Each token's largest logit, and the sum of exp(logit − largest)."""
    largest, total = tl.full((TOKENS, 1), float("-inf"), tl.float32), tl.zeros((TOKENS, 1), tl.float32)
    for first in range(0, per_token, ENTRIES):
        entry, _, given = entries_at(token, first, tokens, per_token)
        logits = tl.load(logits_ptr + entry, given, other=float("-inf"))
        larger = tl.maximum(largest, tl.max(logits, 1, keep_dims=True))
        shift = tl.where(larger == float("-inf"), 0.0, larger)
        largest, total = larger, total * tl.exp(largest - shift) + row_sum(tl.exp(logits - shift))
    return largest, total


@triton.jit(do_not_specialize=["tokens", "per_token"])
def sampled_losses(table_rows_ptr, logits_ptr, loss_ptr, tokens, per_token):
    token = tile_rows(tl.program_id(0), TOKENS)
    real = tl.load(table_rows_ptr + token * per_token, token < tokens, other=-1) >= 0
    largest, total = softmax_statistics(logits_ptr, token, tokens, per_token)
    positive = tl.load(logits_ptr + token * per_token, real, other=0.0)
    loss = tl.where(real, largest, 0.0) - positive + tl.log(tl.where(real, total, 1.0))
    tl.store(loss_ptr + token, loss, token < tokens)


@triton.jit(do_not_specialize=["tokens", "per_token"])
def weigh_entries(
    table_rows_ptr,
    logits_ptr,
    norms_ptr,
    dloss_ptr,
    weights_ptr,
    decays_ptr,
    tokens,
    per_token,
    temperature,
    eps,
):
    """An entry adds weight·row to its query's gradient, and weight·query − decay·row to its row's."""
    token = tile_rows(tl.program_id(0), TOKENS)
    temperature, eps = tl.cast(temperature, tl.float32), tl.cast(eps, tl.float32)
    largest, total = softmax_statistics(logits_ptr, token, tokens, per_token)
    dloss = tl.load(dloss_ptr + token, token < tokens, other=0.0).to(tl.float32)
    for first in range(0, per_token, ENTRIES):
        entry, index, given = entries_at(token, first, tokens, per_token)
        counts = tl.load(table_rows_ptr + entry, given, other=-1) >= 0
        logits = tl.load(logits_ptr + entry, counts, other=0.0)
        probability = tl.exp(logits - tl.where(counts, largest, 0.0)) / tl.where(counts, total, 1.0)
        dlogits = tl.where(counts, (probability - tl.where(index == 0, 1.0, 0.0)) * dloss, 0.0)
        weights = dlogits / temperature
        if norms_ptr is not None:
            norm = tl.load(norms_ptr + entry, counts, other=1.0)
            divisor = tl.maximum(norm, eps)
            weights /= divisor
            if decays_ptr is not None:
                tl.store(
                    decays_ptr + entry,
                    tl.where(norm >= eps, dlogits * logits / divisor / divisor, 0.0),
                    given,
                )
        tl.store(weights_ptr + entry, weights, given)


@triton.jit(do_not_specialize=["per_token"])
def query_gradients(
    table_ptr,
    table_gap,
    table_rows_ptr,
    weights_ptr,
    dqueries_ptr,
    per_token,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """dqueries[token] = Σ weight·table[row], over the token's entries."""
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token, first = (tl.program_id(0) // CHUNKS).to(tl.int64), tl.program_id(0) % CHUNKS * BLOCK
    column, own = tile_columns(first, ROWS, BLOCK), first + tl.arange(0, BLOCK)[None, :]
    sums = tl.zeros((1, BLOCK), tl.float32)
    for step in range(0, per_token, ROWS):
        index = step + tl.arange(0, ROWS)[:, None]
        entry = token * per_token + index
        row = tl.load(table_rows_ptr + entry, index < per_token, other=-1).to(tl.int64)
        items = load(table_ptr, row, column, (row >= 0) & (column < WIDTH), WIDTH, table_gap)
        sums += tl.sum(items * tl.load(weights_ptr + entry, index < per_token, other=0.0), 0, keep_dims=True)
    store(dqueries_ptr, token, own, own < WIDTH, WIDTH, sums)


def _prepare_by_token(kernel: Any, a: Forward | Backward, asserts: bool = False) -> Callable[..., None]:
    """For one of the small kernels."""
    launcher = Launcher(kernel, device_of(a.queries), constants={}, warps=4, asserts=asserts)

    def launch(table_rows: torch.Tensor, **arguments: Any) -> None:
        tokens, per_token = table_rows.shape
        grid = (ceil_div(tokens, TOKENS.value), 1)
        launcher.launch(grid, table_rows_ptr=table_rows, tokens=tokens, per_token=per_token, **arguments)

    return launch


def prepare_forward(a: Forward) -> Launch:
    tiling = tiling_of_sums(a.table.shape[1])
    span = ceil_div(_SPAN, tiling.rows) * tiling.rows
    constants = dict(tiling.constants, SPAN=span)
    logits = Launcher(sampled_logits, device_of(a.queries), constants=constants, warps=1)
    choose, lose = _prepare_by_token(choose_entries, a, asserts=True), _prepare_by_token(sampled_losses, a)

    def launch(a: Forward, results: Results, empty: Empty) -> None:
        tokens, per_token = results.table_rows.shape
        (queries, queries_gap), (table, table_gap) = with_gap(a.queries), with_gap(a.table)
        choose(
            results.table_rows,
            positives_ptr=contiguous(a.positives),
            negatives_ptr=contiguous(a.negatives),
            table_size=a.table.shape[0],
        )
        logits.launch(
            (tokens * ceil_div(per_token, span), 1),
            queries_ptr=queries,
            queries_gap=queries_gap,
            table_ptr=table,
            table_gap=table_gap,
            table_rows_ptr=results.table_rows,
            logits_ptr=results.logits,
            norms_ptr=results.norms,
            per_token=per_token,
            temperature=a.temperature,
            eps=a.eps,
        )
        lose(results.table_rows, logits_ptr=results.logits, loss_ptr=results.loss)

    return launch


def prepare_backward(a: Backward) -> Launch:
    tiling = tiling_of_sums(a.table.shape[1])
    to_queries = Launcher(query_gradients, device_of(a.queries), constants=tiling.constants, warps=1)
    weigh, table_sums = _prepare_by_token(weigh_entries, a), prepare_table_sums(a.queries, tables=1)

    def launch(a: Backward, gradients: Gradients, empty: Empty) -> None:
        table_rows, (table, table_gap) = contiguous(a.table_rows), with_gap(a.table)
        tokens, per_token = table_rows.shape
        weights = empty(table_rows.shape, torch.float32)
        decays = empty(table_rows.shape, torch.float32) if a.normalize and a.needs.table else None
        weigh(
            table_rows,
            logits_ptr=contiguous(a.logits),
            norms_ptr=contiguous(a.norms),
            dloss_ptr=contiguous(a.dloss),
            weights_ptr=weights,
            decays_ptr=decays,
            temperature=a.temperature,
            eps=a.eps,
        )
        if gradients.queries is not None:
            to_queries.launch(
                (tokens * tiling.chunks, 1),
                table_ptr=table,
                table_gap=table_gap,
                table_rows_ptr=table_rows,
                weights_ptr=weights,
                dqueries_ptr=gradients.queries,
                per_token=per_token,
            )
        if gradients.table is not None:
            table_sums(Terms(a.queries, weights, decays, table), table_rows, [(0, gradients.table)], empty)

    return launch
