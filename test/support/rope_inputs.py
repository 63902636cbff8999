"""Arguments for `rope` and `rms_norm_rope`."""

import itertools

import pytest
import table

ROPE = table.Sample(table.entry("rms_norm_rope"))
ALONE = table.Sample(table.ROPE_ALONE)
BY_POSITION = [
    table.Sample(ALONE.entry, ("positions",)),
    table.Sample(ROPE.entry, ("half_tables_by_position",)),
]
EVERY_FORM = pytest.mark.parametrize(
    ("interleaved", "across_heads"), [*itertools.product((False, True), repeat=2)]
)


def heads_of(device, tokens, heads, size, rotated, table_shape=None, **options):
    data, table_shape = table.Data(device=device), tokens if table_shape is None else table_shape
    tables = {name: data.randn(*table_shape, rotated) for name in ("cos", "sin")}
    return dict(x=data.randn(*tokens, heads, size), weight=data.randn(heads, size), **tables, **options)
