"""The matmul's tiles. The choice of a kernel needs them too, and must not import Gluon."""

from dataclasses import dataclass

ROWS, COLUMNS, STEP = 128, 256, 64


@dataclass(frozen=True)
class Setting:
    """All that is compiled in, but for the epilogue."""

    depth: int
    width: int
    weights: int  # two share a tile's columns, so that the epilogue gets a piece of each product
    transposed: bool  # whether a weight is [width, depth], as in `nn.Linear`

    @property
    def columns(self) -> int:
        return COLUMNS // self.weights

    @property
    def tiles_across(self) -> int:
        return -(-self.width // self.columns)

    def tiles(self, rows: int) -> int:
        return -(-rows // ROWS) * self.tiles_across
