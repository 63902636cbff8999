"""Cases for the rotary embedding alone. Bytes count the heads only: the tables and positions are overhead."""

from typing import Any

import torch

from .case import Case, Workload
from .row_cases import Randn
from .transformer_cases import case, rotary_tables


def rope(
    randn: Randn,
    batch: int,
    length: int,
    heads: int,
    size: int,
    fp32_tables: bool = False,
    interleaved: bool = False,
    half_tables: bool = False,
    looked_up: bool = False,
) -> Workload:
    """The batch shares the tables. If they are `looked_up`, each sequence starts at a position of its own."""
    x = randn(batch, length, heads, size)
    rows = 2 * length if looked_up else length
    cos, sin = rotary_tables(randn, rows, size, fp32_tables, interleaved, half_tables)
    positions = (torch.randint(length, (batch, 1)) + torch.arange(length)).to(x.device) if looked_up else None
    options = dict(interleaved=interleaved, half_tables=half_tables, positions=positions)
    return Workload(lambda ops, x: ops.rope(x, cos, sin, **options), (x,), (2 * x.nbytes, 2 * x.nbytes))


def rope_case(size: int, note: str = "", heads: int = 32, **options: Any) -> Case:
    name = f"rope{note} 8×4096×{heads}×{size}"
    return case(name, rope, batch=8, length=4096, heads=heads, size=size, **options)


HEAD_SIZES = (64, 80, 96, 128, 160)
SUITES = {
    "rope": [
        *(rope_case(size) for size in HEAD_SIZES),
        *(rope_case(size, ", interleaved", interleaved=True) for size in HEAD_SIZES),
        rope_case(128, heads=8),
        rope_case(128, ", half tables", half_tables=True),
        rope_case(
            128, ", interleaved, fp32 half tables", interleaved=True, half_tables=True, fp32_tables=True
        ),
        rope_case(128, ", positions", looked_up=True),
        rope_case(64, ", positions, fp32 half tables", looked_up=True, half_tables=True, fp32_tables=True),
    ]
}
