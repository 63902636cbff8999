"""What a row op declares about its tensors, from which follows how it takes jagged tensors and DTensors."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Rows:
    """Names of arguments, the same in a family's public and private ops. All rows share any other tensor."""

    per_row: tuple[str, ...]  # laid out like the first of them, which is the op's first argument
    tables: tuple[str, ...] = ()  # the same, or one vector for all rows
    positions: str | None = None  # if a call has it, it picks each row's own row of the tables
    modulators: tuple[str, ...] = ()  # as tables, or with a row for each sample
    indices: tuple[str, ...] = ()  # name rows of the whole tensor, so a call with them is not nested or split
    by_head: bool = False  # whether the first argument ends in `[heads, size]`, where tables have no heads
    statistics: tuple[str, ...] = ("stats",)  # results that only backward reads. The others go by row.
    transposed: tuple[str, ...] = ()  # results that are [values, ...], and in public a dense [rows, values]

    @property
    def arguments(self) -> tuple[str, ...]:
        return (*self.per_row, *self.tables, *self.modulators, *self.indices)

    def with_positions(self) -> "Rows":
        """For a call that has them. They go by row, and all rows share the tables."""
        return (
            self
            if self.positions is None
            else replace(self, per_row=(*self.per_row, self.positions), tables=())
        )
