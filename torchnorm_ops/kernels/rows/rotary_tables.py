"""The gradients of the rotary tables. They take a pass of their own, since few models need them.

That pass gives a row for each token. With positions, those rows are then added up as an embedding's are.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from ...meta import rope, rotary
from ...meta.common import Empty, Launch
from ..common.tile import rounded, store, tile_columns, tile_rows
from ..gather.table_sums import Terms, prepare_table_sums
from ..runtime.device import device_of
from ..runtime.launcher import Launcher, ceil_div
from ..runtime.layout import contiguous
from .rotary_pairs import load_head_weight, load_pairs, quarter_turn, side_of_pairs, split_pairs, store_pairs
from .rotary_tokens import rotation_constants
from .shared.launch import rounding_to

_TILE = 1024


@triton.jit
def store_by_pair(pointer, token, token_mask, first, sums, PAIRS: tl.constexpr):
    """Both columns of a pair use the same value of a half table."""
    left, right = split_pairs(sums)
    pair = tile_columns(first // 2, left.shape[0], left.shape[1])
    store(pointer, token, pair, token_mask & (pair < PAIRS), PAIRS, left + right)


@triton.jit(do_not_specialize=["tokens"])
def rotary_table_gradients(
    x_ptr,
    weight_ptr,
    dy_ptr,
    stats_ptr,
    dcos_ptr,
    dsin_ptr,
    tokens,
    weight_offset,
    INTERLEAVED: tl.constexpr,
    HALF_TABLES: tl.constexpr,
    ACROSS_HEADS: tl.constexpr,
    ROUND_TO: tl.constexpr,
    WEIGHT_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    ROTATED: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """dcos = Σ dy·z, and dsin = Σ dy·quarter_turn(z), over a token's heads. z is x, after its norm if any."""
    token, first = tile_rows(tl.program_id(0), TOKENS), tl.program_id(1) * BLOCK
    token_mask = token < tokens
    left = side_of_pairs(first, False, INTERLEAVED, TOKENS, BLOCK, ROTATED, ROTATED, ROTATED)
    right = side_of_pairs(first, True, INTERLEAVED, TOKENS, BLOCK, ROTATED, ROTATED, ROTATED)
    dcos, dsin = tl.zeros((TOKENS, BLOCK), tl.float32), tl.zeros((TOKENS, BLOCK), tl.float32)
    for head in range(HEADS):
        row = token * HEADS + head
        z = load_pairs(x_ptr + row * HEAD, 0, token_mask, left, right, INTERLEAVED)
        dy = load_pairs(dy_ptr + row * HEAD, 0, token_mask, left, right, INTERLEAVED)
        if stats_ptr is not None:
            rstd = tl.load(stats_ptr + (token if ACROSS_HEADS else row), token_mask, other=0.0)
            z = rounded(z * rstd, ROUND_TO) * load_head_weight(
                weight_ptr, weight_offset, row, left, right, INTERLEAVED, WEIGHT_HEADS, HEAD, HEAD
            )
        dcos += dy * z
        dsin += dy * quarter_turn(z)
    if HALF_TABLES:
        store_by_pair(dcos_ptr, token, token_mask, first, dcos, ROTATED // 2)
        store_by_pair(dsin_ptr, token, token_mask, first, dsin, ROTATED // 2)
    else:
        store_pairs(dcos_ptr, token, token_mask, left, right, dcos, INTERLEAVED, ROTATED, ROTATED)
        store_pairs(dsin_ptr, token, token_mask, left, right, dsin, INTERLEAVED, ROTATED, ROTATED)


def _norm_constants(a: rope.Backward | rotary.Backward) -> dict[str, Any]:
    if isinstance(a, rope.Backward):
        return dict(ACROSS_HEADS=False, ROUND_TO=None, WEIGHT_HEADS=1)
    return dict(
        ACROSS_HEADS=a.across_heads,
        ROUND_TO=rounding_to(a.x.dtype, wanted=a.round_before_weight),
        WEIGHT_HEADS=rotary.weight_heads(a),
    )


def _norm_arguments(a: rope.Backward | rotary.Backward) -> dict[str, Any]:
    if isinstance(a, rope.Backward):
        return dict(weight_ptr=None, stats_ptr=None, weight_offset=None)
    return dict(
        weight_ptr=contiguous(a.weight), stats_ptr=contiguous(a.stats), weight_offset=a.weight_offset or None
    )


def _prepare_by_token(a: rope.Backward | rotary.Backward) -> Launch:
    """Its results are the gradients of cos and sin, with a row for each token."""
    rotated = int(rope.rotated_columns(a))
    block = min(triton.next_power_of_2(rotated), _TILE)
    constants = dict(rotation_constants(a, a.dy), **_norm_constants(a), TOKENS=_TILE // block, BLOCK=block)
    launcher = Launcher(rotary_table_gradients, device_of(a.dy), constants=constants, warps=4)

    def launch(a: rope.Backward | rotary.Backward, results: Any, empty: Empty) -> None:
        tokens, (dcos, dsin) = math.prod(a.dy.shape[:-2]), results
        launcher.launch(
            (ceil_div(tokens, _TILE // block), ceil_div(rotated, block)),
            x_ptr=contiguous(a.x),
            dy_ptr=contiguous(a.dy),
            dcos_ptr=dcos,
            dsin_ptr=dsin,
            tokens=tokens,
            **_norm_arguments(a),
        )

    return launch


def prepare_table_gradients(a: rope.Backward | rotary.Backward) -> Launch | None:
    """None if the call needs neither."""
    if not (a.needs.cos or a.needs.sin) or not int(a.cos.shape[-1]):
        return None
    by_token = _prepare_by_token(a)
    if a.positions is None:
        return lambda a, grads, empty: by_token(a, (grads.cos, grads.sin), empty)
    by_position = [prepare_table_sums(table, tables=1) for table in (a.cos, a.sin)]

    def launch(a: Any, grads: Any, empty: Empty) -> None:
        table_rows, totals = contiguous(a.positions).view(-1, 1), (grads.cos, grads.sin)
        shape = table_rows.shape[0], a.cos.shape[1]
        terms = [None if total is None else empty(shape, torch.float32) for total in totals]
        by_token(a, terms, empty)
        for add_up, its_terms, total in zip(by_position, terms, totals, strict=True):
            if its_terms is not None:
                add_up(Terms(its_terms), table_rows, [(0, total)], empty)

    return launch
