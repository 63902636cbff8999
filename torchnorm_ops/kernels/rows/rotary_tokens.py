"""Finding a row's token: in x, in the rotary tables and among the positions.

A token has HEADS heads of HEAD columns. The tokens come in runs, such as a batch's sequences, and `run` is
their length. A table that they share has a stride of 0 for them, and so have positions that they share.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...meta.rope import Rotation, rotated_columns
from ..common.tile import row_stride
from ..runtime.assertions import assert_all
from .shared.inputs import Numbers

LOOKED_UP = ("cos", "sin", "positions")  # by all of a token's heads, so the caches serve them


@triton.jit
def place_of(row, run, HEADS: tl.constexpr, HEAD: tl.constexpr, WIDTH: tl.constexpr):
    """Each row's first head, its token, that token's run, and its index in the run."""
    ROWS_A_TOKEN: tl.constexpr = HEADS * HEAD // WIDTH
    token, run = row // ROWS_A_TOKEN, tl.maximum(run, 1)
    return row % ROWS_A_TOKEN, token, token // run, token % run


@triton.jit
def token_starts(pointer, token_stride, run_stride, place):
    _, token, run, index = place
    return pointer + (token * token_stride if run_stride is None else run * run_stride + index * token_stride)


@triton.jit
def row_starts(pointer, gap, token_stride, run_stride, place, HEADS: tl.constexpr, HEAD: tl.constexpr):
    pointer = token_starts(pointer, HEADS * HEAD if token_stride is None else token_stride, run_stride, place)
    return pointer + place[0] * row_stride(HEAD, gap)


@triton.jit
def place_in_tables(positions_ptr, gap, run_stride, table_rows, place, row_mask):
    """A position stands in for its token. Also returns the rows whose tokens are in the tables."""
    if positions_ptr is not None:
        pointer = token_starts(positions_ptr, row_stride(1, gap), run_stride, place)
        position = tl.load(pointer, row_mask, other=0).to(tl.int64)
        place = place[0], position, place[2], place[3]
        row_mask &= (position >= 0) & (position < table_rows)
    return place, row_mask


@triton.jit
def table_starts(pointer, gap, run_stride, place, HALF_TABLES: tl.constexpr, ROTATED: tl.constexpr):
    return token_starts(pointer, row_stride(ROTATED // 2 if HALF_TABLES else ROTATED, gap), run_stride, place)


@triton.jit
def check_positions(positions_ptr, in_tables, row_mask, armed):
    """Call it last, or the loads after it would wait for the positions."""
    if positions_ptr is not None:
        assert_all(in_tables == row_mask, armed, "positions must name a row of cos and sin")


def token_numbers(a: Rotation) -> Numbers:
    return dict(
        run=lambda a: a.x.shape[-3] if a.x.dim() > 2 else 1,
        table_rows=None if a.positions is None else lambda a: a.cos.shape[0],
    )


def rotation_constants(a: Rotation, x: Tensor) -> dict[str, Any]:
    return dict(
        INTERLEAVED=a.interleaved,
        HALF_TABLES=a.half_tables,
        HEADS=int(x.shape[-2]),
        HEAD=int(x.shape[-1]),
        ROTATED=int(rotated_columns(a)),
    )
