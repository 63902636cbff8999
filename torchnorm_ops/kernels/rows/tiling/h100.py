"""Where an H100 is faster than with the default tiling. `python -m benchmarks.sweep` measures each entry."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from .work import Traffic, Work

LEAN, AFFINE, RESIDUAL, SUBSET, ACTIVATED, ROTARY, GATED, BRANCH, HEAVY = ALL = tuple(Work)


class Setting(NamedTuple):
    works: Collection[Work]
    above: int  # it holds for the widths above this,
    to: int  # up to and including this
    changes: dict[str, Any]  # to the default's fields
    float32_rows: bool = False


ANY_WIDER = 2**20
# With a second program, an SM computes one row while it loads another.
TWO_AN_SM: dict[str, Any] = dict(warps=8, registers=128)
FOUR_AN_SM = dict(block=4096, warps=8, registers=64)
ONE_PASS = dict(block=16384, programs=1, reload=True, paired=False)
FORWARD = [
    Setting({SUBSET}, above=64, to=127, changes=dict(rows=8, warps=1)),
    Setting({LEAN, AFFINE, RESIDUAL, SUBSET, ACTIVATED}, above=128, to=191, changes=dict(rows=8, warps=2)),
    Setting({LEAN, AFFINE, RESIDUAL, SUBSET, ACTIVATED}, above=256, to=383, changes=dict(rows=2, warps=1)),
    Setting({ROTARY}, above=64, to=128, changes=dict(rows=8)),
    Setting({ROTARY}, above=256, to=383, changes=dict(rows=2)),
    Setting({ROTARY}, above=6144, to=8192, changes=dict(warps=4)),
    Setting({HEAVY}, above=6144, to=12288, changes=TWO_AN_SM),
    Setting({GATED}, above=4095, to=4096, changes=dict(warps=4)),
    Setting({GATED}, above=8191, to=12288, changes=TWO_AN_SM),
    Setting({SUBSET}, above=8192, to=12288, changes=TWO_AN_SM),
    Setting({RESIDUAL, SUBSET, GATED}, above=12288, to=14336, changes=TWO_AN_SM),
    Setting({GATED}, above=15360, to=16384, changes=FOUR_AN_SM),
    Setting({AFFINE}, above=20480, to=24576, changes=dict(warps=16)),
    Setting({HEAVY}, above=20480, to=ANY_WIDER, changes=FOUR_AN_SM),
    Setting({GATED}, above=28672, to=ANY_WIDER, changes=FOUR_AN_SM),
    Setting({RESIDUAL, SUBSET}, above=32768, to=ANY_WIDER, changes=FOUR_AN_SM),
    Setting({LEAN, AFFINE}, above=40960, to=ANY_WIDER, changes=dict(block=32768, warps=32)),
    Setting(
        {LEAN, AFFINE}, above=32768, to=ANY_WIDER, changes=dict(block=32768, warps=32), float32_rows=True
    ),
    Setting(
        {RESIDUAL, GATED}, above=24576, to=ANY_WIDER, changes=dict(block=16384, warps=32), float32_rows=True
    ),
]
BACKWARD = [
    Setting({ACTIVATED}, above=128, to=191, changes=dict(rows=2, warps=1, programs=12, stages=3)),
    Setting({ACTIVATED}, above=256, to=576, changes=dict(rows=1, warps=1, programs=12)),
    Setting({ACTIVATED}, above=2048, to=2816, changes=dict(stages=4)),
    Setting({ACTIVATED}, above=3072, to=4096, changes=dict(warps=4, programs=2, reload=True)),
    Setting({BRANCH, HEAVY}, above=128, to=191, changes=dict(rows=8)),
    Setting({*ALL} - {ROTARY}, above=128, to=191, changes=dict(rows=8, programs=3)),
    Setting({SUBSET, BRANCH, HEAVY}, above=256, to=383, changes=dict(rows=1, warps=1, programs=8)),
    Setting({*ALL} - {ROTARY}, above=256, to=383, changes=dict(warps=2, programs=4)),
    # Each thread then holds both of a tile's rows, and adds up their sums alone. That shows with few rows.
    Setting({LEAN, AFFINE}, above=511, to=512, changes=dict(warps=2, programs=4, stages=3)),
    Setting({SUBSET}, above=512, to=640, changes=dict(programs=6, stages=4)),
    Setting({SUBSET}, above=640, to=1024, changes=dict(programs=6)),
    Setting({ROTARY}, above=512, to=1024, changes=dict(programs=8)),
    Setting({BRANCH}, above=1024, to=1280, changes=dict(stages=4)),
    Setting({SUBSET, ACTIVATED}, above=1024, to=1536, changes=dict(warps=2, programs=4)),
    Setting({SUBSET}, above=1536, to=1792, changes=dict(stages=4)),
    Setting({SUBSET}, above=3072, to=4096, changes=dict(warps=4, programs=2)),
    Setting({LEAN, AFFINE, ACTIVATED, ROTARY}, above=4096, to=5632, changes=dict(stages=4)),
    Setting({GATED}, above=6144, to=8191, changes=dict(warps=8, reload=True)),
    Setting({BRANCH}, above=6144, to=7168, changes=dict(warps=8, reload=True)),
    Setting({BRANCH}, above=7168, to=8192, changes=dict(warps=8, reload=True, stages=2)),
    Setting({LEAN}, above=10240, to=16384, changes=dict(stages=1)),
    Setting({AFFINE}, above=14335, to=14336, changes=dict(ONE_PASS, warps=8)),
    Setting({AFFINE}, above=16383, to=16384, changes=dict(warps=16, reload=False)),
    Setting({LEAN, AFFINE, SUBSET, GATED}, above=8192, to=10240, changes=dict(warps=8)),
    Setting({SUBSET}, above=10240, to=12288, changes=dict(warps=8)),
    Setting({RESIDUAL}, above=10240, to=12288, changes=dict(warps=16), float32_rows=True),
    Setting({GATED}, above=12287, to=12288, changes=dict(ONE_PASS, warps=8)),
    Setting({RESIDUAL}, above=16383, to=16384, changes=dict(ONE_PASS, warps=16)),
    Setting({ACTIVATED}, above=12288, to=ANY_WIDER, changes=dict(block=1024, warps=2, programs=6)),
    Setting({SUBSET}, above=12288, to=ANY_WIDER, changes=dict(programs=3)),
]


def changes(settings: Sequence[Setting], width: int, work: Work, traffic: Traffic) -> dict[str, Any]:
    """Those of the first setting that applies."""
    for setting in settings:
        is_for_kernel = work in setting.works and setting.float32_rows == traffic.float32_rows
        if is_for_kernel and setting.above < width <= setting.to:
            return setting.changes
    return {}
