"""Looking up the relative bias of a tile of scores, in the tables that `bias_tables.py` prepares."""

import triton
import triton.language as tl

from ..tile.mask import position
from .buckets import BIASES, bisect, from_cells, time_difference

MOST_ROWS = tl.constexpr(128)  # of a tile
MARGIN = tl.constexpr(2 * MOST_ROWS.value)  # copies of the position table's end entries, beyond them


@triton.constexpr_function
def bias_type():
    """One sequence's view of the tables. Those of an absent bias are None.

    `reach` is P − 1, and `count` that of the boundaries. The starts are the rows of the sequence's index 0.
    """
    from collections import namedtuple

    return namedtuple(
        "Bias",
        "position_ptr reach time_ptr boundaries_ptr count cells_ptr "
        "query_times_ptr query_start key_times_ptr key_start",
    )


@triton.jit
def fetch(pointers, PTX: tl.constexpr):
    """Of float32. Triton's own load would change the tile's layout, through shared memory."""
    if PTX:
        values = tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=f,l", [pointers.to(tl.int64)], tl.float32, is_pure=True, pack=1
        )
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def positions_past(first, offset, rule):
    """How far each of these tokens' positions is past the first's, as two terms.

    In a product's layout, one is the same for all of a thread's elements, and the compiler knows the other.
    So it can share their loads, and fold the addresses.
    """
    if rule.context is not None or rule.targets is not None:
        own, known = position(first + offset, rule) - position(first, rule), tl.zeros_like(offset)
    else:
        known = offset & (~6 if offset.shape[0] == 1 else 8)
        own = offset & (6 if offset.shape[0] == 1 else ~8)
    return own, known


@triton.jit
def half_position_bias(bias, first_i, first_j, query, key, rule, PTX: tl.constexpr):
    """Only the tile's corner is clamped. The table's margins do the rest."""
    distance, furthest = position(first_j, rule) - position(first_i, rule), bias.reach + MOST_ROWS
    corner = tl.minimum(tl.maximum(distance, -furthest), furthest) + (bias.reach + MARGIN)
    own_query, known_query = positions_past(first_i, query, rule)
    own_key, known_key = positions_past(first_j, key, rule)
    return fetch(bias.position_ptr + (corner - own_query + own_key) + (known_key - known_query), PTX)


@triton.jit
def half_time_bias(bias, i, j, length, key_times, SEARCH: tl.constexpr, PTX: tl.constexpr):
    difference = time_difference(bias, i, j, length, PTX, key_times)
    if SEARCH:
        values = fetch(bias.time_ptr + bisect(bias, difference, PTX), PTX)
    else:
        values = from_cells(bias.cells_ptr + BIASES, difference, PTX).to(tl.float32, bitcast=True)
    return values


@triton.jit
def half_bias(
    bias, first_i, first_j, query, key, rule, SEARCH: tl.constexpr, PTX: tl.constexpr, key_times=None
):
    """`query` and `key` count from those first indices, and broadcast to a tile."""
    if bias.position_ptr is None:
        values = half_time_bias(bias, first_i + query, first_j + key, rule.length, key_times, SEARCH, PTX)
    else:
        values = half_position_bias(bias, first_i, first_j, query, key, rule, PTX)
        if bias.time_ptr is not None:
            values += half_time_bias(
                bias, first_i + query, first_j + key, rule.length, key_times, SEARCH, PTX
            )
    return values
