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

    @property
    def band(self) -> int:
        """Rows of tiles that take the same columns together, so that a large weight is read less often."""
        fits_the_l2_cache = 2 * self.weights * self.depth * self.width <= 2**23
        return 1 if fits_the_l2_cache else 16

    def tiles(self, rows: int) -> int:
        return -(-rows // ROWS) * self.tiles_across
