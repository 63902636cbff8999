"""Which of the two matmuls serves a call, if either. Otherwise cuBLAS does, with a pass for the epilogue."""

import functools
from typing import Any

from torch import Tensor

from ... import backends
from ...meta.common import Empty, Launch
from ..runtime.device import device_of
from ..runtime.fallback import with_fallback
from ..runtime.launcher import building, ceil_div
from . import few_rows
from .steps import STEPS, Step
from .tiles import COLUMNS, ROWS, STEP, Setting

# Times, as the depth that takes as long to multiply. They are fitted to an H100, at widths from 256 to 4,096.
_SHORTEST_TILE = 400  # which is its epilogue's time
_SPARED_PASS = 800
_LAST_LOADS = 1000  # a program's last epilogue overlaps nothing, so it waits for what it reads
# For few rows, as sizes of a weight. They are fitted to an H100 too, at widths from 512 to 8,192.
_COLUMNS_AT_FULL_SPEED, _SPARED_LAUNCH = 3100, 7_500_000

_UNREADABLE = "its rows are not dense and aligned"


def is_faster(step: Step, setting: Setting, rows: int, sms: int) -> bool:
    """Its one tile size can leave SMs idle in the last wave, where cuBLAS would pick another."""
    waves, depth = ceil_div(setting.tiles(rows), sms), ceil_div(setting.depth, STEP) * STEP
    fused = waves * max(depth, _SHORTEST_TILE) + (_LAST_LOADS if step.reads else 0)
    separately = rows * setting.width * setting.weights * (setting.depth + _SPARED_PASS)
    return fused * sms * ROWS * COLUMNS < separately


def is_faster_on_few_rows(step: Step, setting: Setting, rows: int) -> bool:
    """A narrow weight gives it few programs. If that is also deep, cuBLAS wins by splitting the depth."""
    can_serve = step.transposed and not step.takes_bias
    idle_columns = _COLUMNS_AT_FULL_SPEED - setting.width
    return can_serve and 0 < rows <= few_rows.MOST_ROWS and setting.depth * idle_columns < _SPARED_LAUNCH


def _why_never(a: Any) -> str | None:
    """For all calls with this one's key."""
    device, step = device_of(a.x), STEPS[type(a)]
    if not device.hopper:
        return "the GPU is not a Hopper"
    if a.x.element_size() != 2:
        return "its dtype is not of 16 bits"
    setting, columns = step.setting(a), [option for option in step.options_of(a) if isinstance(option, int)]
    sizes = setting.depth, setting.width
    has_whole_vectors = all(sizes) and all(size % 8 == 0 for size in (*sizes, *columns))
    return None if has_whole_vectors else "its sizes are not multiples of 8"


def _has_aligned_rows(matrix: Tensor) -> bool:
    """Triton also compiles a pointer's alignment in, and a direct launch does not look into tuples."""
    stride, step = matrix.stride()
    return step == 1 and stride % 8 == 0 and matrix.shape[1] <= stride < 2**39 and matrix.data_ptr() % 16 == 0


def _are_dense(*tensors: Tensor) -> bool:
    return all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in tensors)


def is_traceable(a: Any) -> bool:
    """A graph that may get other numbers of rows calls the op, which then chooses for each."""
    if "hopper_matmul" in backends.DISABLED or _why_never(a):
        return True
    step, rows = STEPS[type(a)], a.x.shape[0]
    setting, sms = step.setting(a), device_of(a.x).sms
    return isinstance(rows, int) and not (
        is_faster_on_few_rows(step, setting, rows) or is_faster(step, setting, rows, sms)
    )


def prepare(a: Any, separately: Launch) -> Launch:
    step, device, why_never = STEPS[type(a)], device_of(a.x), _why_never(a)
    setting = step.setting(a)

    def why_not_many(a: Any) -> str | None:
        if not is_faster(step, setting, a.x.shape[0], device.sms):
            return "cuBLAS is faster at this size"
        is_readable = all(map(_has_aligned_rows, (a.x, *step.weights_of(a))))
        return None if is_readable and _are_dense(*step.reads_of(a), *step.bias_of(a)) else _UNREADABLE

    def why_not_few(a: Any) -> str | None:
        return None if _are_dense(a.x, *step.weights_of(a), *step.reads_of(a)) else _UNREADABLE

    def prepare_many(a: Any) -> Launch:
        with building():  # Gluon is experimental, so a release may not even import our code
            from . import launch
        return launch.prepare(step, a)

    choose = functools.partial(with_fallback, "hopper_matmul", otherwise=separately)
    subject = f"the epilogue {step.epilogue.__name__}"
    on_many = choose(
        subject=subject,
        why_never=why_never or (None if device.nvidia else "the interpreter cannot run Gluon"),
        why_not=why_not_many,
        prepare=prepare_many,
    )
    on_few = choose(
        subject=f"{subject} on few rows",
        why_never=why_never,
        why_not=why_not_few,
        prepare=functools.partial(few_rows.prepare, step),
    )

    def launch(a: Any, results: Any, empty: Empty) -> None:
        (on_few if is_faster_on_few_rows(step, setting, a.x.shape[0]) else on_many)(a, results, empty)

    return launch
