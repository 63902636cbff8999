"""What a row op declares about its tensors, from which follows how it takes jagged tensors and DTensors."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rows:
    """Names of arguments, the same in a family's public and private ops. All rows share any other tensor."""

    per_row: tuple[str, ...]  # laid out like the first of them, which is the op's first argument
    tables: tuple[str, ...] = ()  # the same, or one vector for all rows
    modulators: tuple[str, ...] = ()  # as tables, or with a row for each sample
    indices: tuple[str, ...] = ()  # name rows of the whole tensor, so a call with them is not nested or split
    by_head: bool = False  # whether the first argument ends in `[heads, size]`, where tables have no heads
    statistics: tuple[str, ...] = ("stats",)  # results that only backward reads. The others go by row.

    @property
    def arguments(self) -> tuple[str, ...]:
        return (*self.per_row, *self.tables, *self.modulators, *self.indices)
