"""Cutting a matrix into tiles, and the sequences into the shares that programs check."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.tile import tile_columns, tile_rows
from ..runtime.launcher import ceil_div, clamp

CHECKED = tl.constexpr(128)  # sequences for each program
_MOST_ROWS = 128
_NARROWEST = 8  # the columns that one call of dropout's generator serves


class Tiling(NamedTuple):
    width: int
    rows: int
    block: int

    @property
    def constants(self) -> dict[str, int]:
        return dict(WIDTH=self.width, ROWS=self.rows, BLOCK=self.block)

    @property
    def chunks(self) -> int:
        return ceil_div(self.width, self.block)

    def programs(self, rows: int) -> int:
        return ceil_div(rows, self.rows) * self.chunks


def tiling_of(width: int, elements: int, widest: int) -> Tiling:
    """Tiles of up to that many elements and columns."""
    width = int(width)
    block = clamp(triton.next_power_of_2(width), _NARROWEST, widest)
    return Tiling(width, clamp(elements // block, 1, _MOST_ROWS), block)


def tiling_of_sums(width: int) -> Tiling:
    """For one warp that loops over gathered rows. More warps would have to combine their sums."""
    return tiling_of(width, elements=1024, widest=256)


@triton.jit
def tile_at(tile, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Its rows, its first column and its columns."""
    CHUNKS: tl.constexpr = max((WIDTH + BLOCK - 1) // BLOCK, 1)
    first = tile % CHUNKS * BLOCK
    return tile_rows(tile // CHUNKS, ROWS), first, tile_columns(first, ROWS, BLOCK)


@triton.jit
def has_checks(last):
    """Whether this program's share has any of the entries up to that one."""
    return tl.program_id(0) <= last // CHECKED


@triton.jit
def own_share():
    return tl.program_id(0).to(tl.int64) * CHECKED + tl.arange(0, CHECKED)


def checkers(last: int) -> int:
    return last // CHECKED.value + 1
