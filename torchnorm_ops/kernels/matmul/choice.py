"""Which calls the Hopper matmul serves. The others take cuBLAS, and then a pass for the epilogue."""

from typing import Any

from torch import Tensor

from ... import backends
from ...meta.common import Launch
from ..runtime.device import device_of
from ..runtime.fallback import with_fallback
from ..runtime.launcher import building, ceil_div
from .steps import STEPS, Step
from .tiles import COLUMNS, ROWS, STEP, Setting

# Times, as the depth that takes as long to multiply. They are fitted to an H100, at widths from 256 to 4,096.
_SHORTEST_TILE = 400  # which is its epilogue's time
_SPARED_PASS = 800
_LAST_LOADS = 1000  # a program's last epilogue overlaps nothing, so it waits for what it reads


def is_faster(step: Step, setting: Setting, rows: int, sms: int) -> bool:
    """Its one tile size can leave SMs idle in the last wave, where cuBLAS would pick another."""
    waves, depth = ceil_div(setting.tiles(rows), sms), ceil_div(setting.depth, STEP) * STEP
    fused = waves * max(depth, _SHORTEST_TILE) + (_LAST_LOADS if step.reads else 0)
    separately = rows * setting.width * setting.weights * (setting.depth + _SPARED_PASS)
    return fused * sms * ROWS * COLUMNS < separately


def _why_never(a: Any) -> str | None:
    """For all calls with this one's key."""
    device, setting = device_of(a.x), STEPS[type(a)].setting(a)
    if not (device.nvidia and device.hopper):
        return "the GPU is not a Hopper"
    if a.x.element_size() != 2:
        return "its dtype is not of 16 bits"
    has_whole_vectors = all(size > 0 and size % 8 == 0 for size in (setting.depth, setting.width))
    return None if has_whole_vectors else "its sizes are not multiples of 8"


def _has_aligned_rows(matrix: Tensor) -> bool:
    """Triton also compiles a pointer's alignment in, and a direct launch does not look into tuples."""
    stride, step = matrix.stride()
    return step == 1 and stride % 8 == 0 and matrix.shape[1] <= stride < 2**39 and matrix.data_ptr() % 16 == 0


def is_traceable(a: Any) -> bool:
    """A graph that may get other numbers of rows calls the op, which then chooses for each."""
    if "hopper_matmul" in backends.DISABLED or _why_never(a):
        return True
    step, rows = STEPS[type(a)], a.x.shape[0]
    return isinstance(rows, int) and not is_faster(step, step.setting(a), rows, device_of(a.x).sms)


def prepare(a: Any, separately: Launch) -> Launch:
    step, sms = STEPS[type(a)], device_of(a.x).sms
    setting = step.setting(a)

    def why_not_this_call(a: Any) -> str | None:
        if not is_faster(step, setting, a.x.shape[0], sms):
            return "cuBLAS is faster at this size"
        reads = [getattr(a, name) for name in step.reads]
        matrices = [a.x, *[getattr(a, name) for name in step.weights], *reads]
        is_readable = all(map(_has_aligned_rows, matrices)) and all(map(Tensor.is_contiguous, reads))
        return None if is_readable else "its rows are not dense and aligned"

    def prepare_hopper(a: Any) -> Launch:
        with building():  # Gluon is experimental, so a release may not even import our code
            from . import launch
        return launch.prepare(step, a)

    return with_fallback(
        "hopper_matmul",
        subject=f"the epilogue {step.epilogue.__name__}",
        why_never=_why_never(a),
        why_not=why_not_this_call,
        prepare=prepare_hopper,
        otherwise=separately,
    )
