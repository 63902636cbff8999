"""A matmul for the few rows of a decoding step, whose time is that of reading the weights.

It takes the Hopper matmul's epilogues. cuBLAS needs three launches for the same work, each with its own
slow start and end.
"""

from typing import Any

import triton
import triton.language as tl

from ...meta.common import Empty, Launch
from ..common.tile import widen
from ..runtime.device import device_of
from ..runtime.launcher import Launcher, ceil_div
from .steps import Step

MOST_ROWS = 32
_COLUMNS, _STEP = 64, 128


@triton.jit(do_not_specialize=["rows"])
def few_rows_matmul(
    x_ptr,
    weight_ptr,
    other_weight_ptr,
    reads,
    others,
    rows,
    EPILOGUE: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Each program multiplies all of x with some rows of each weight. Its tile is transposed."""
    row, column = tl.arange(0, ROWS)[None, :], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    sums, other_sums = tl.zeros((COLUMNS, ROWS), tl.float32), tl.zeros((COLUMNS, ROWS), tl.float32)
    for first in range(0, DEPTH, STEP):
        depth = first + tl.arange(0, STEP)
        x = tl.load(x_ptr + row * DEPTH + depth[:, None], (row < rows) & (depth[:, None] < DEPTH), other=0.0)
        at, mask = column.to(tl.int64) * DEPTH + depth[None, :], (column < WIDTH) & (depth[None, :] < DEPTH)
        sums = tl.dot(tl.load(weight_ptr + at, mask, other=0.0), x, sums)
        if other_weight_ptr is not None:
            other_sums = tl.dot(tl.load(other_weight_ptr + at, mask, other=0.0), x, other_sums)
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    place = row, column, (row < rows) & (column < WIDTH), WIDTH
    if other_weight_ptr is None:
        EPILOGUE(widen(sums.to(DTYPE)), place, *reads, *others)
    else:
        EPILOGUE(widen(sums.to(DTYPE)), widen(other_sums.to(DTYPE)), place, *reads, *others)


def prepare(step: Step, a: Any) -> Launch:
    setting, options = step.setting(a), tuple(map(tl.constexpr, step.options_of(a)))
    sizes = dict(DEPTH=setting.depth, WIDTH=setting.width, ROWS=MOST_ROWS, COLUMNS=_COLUMNS, STEP=_STEP)
    launcher = Launcher(
        few_rows_matmul,
        device_of(a.x),
        constants=dict(sizes, EPILOGUE=step.epilogue),
        warps=4,
        stages=7 if setting.weights == 1 else 5,  # which nearly fill the shared memory
    )

    def launch(a: Any, results: Any, empty: Empty) -> None:
        weight, *others = step.weights_of(a)
        launcher.launch(
            (ceil_div(setting.width, _COLUMNS), 1),
            x_ptr=a.x,
            weight_ptr=weight,
            other_weight_ptr=others[0] if others else None,
            reads=step.reads_of(a),
            others=(*results, *options),
            rows=a.x.shape[0],
        )

    return launch
