"""Which kernel serves a call: the Hopper kernel where it is faster, and otherwise the Triton kernels."""

import warnings
from typing import Any

import torch

from ... import internals
from ...meta.common import Empty, Launch
from ...meta.hstu.attention import Backward, Forward
from ...meta.hstu.bias import has_bias
from ...meta.hstu.paged import is_serving
from ..runtime.device import device_of
from .hopper import setting
from .portable import launch
from .work import tiling

_gluon_works = True


def suits_hopper(a: Forward) -> bool:
    """Whether calls with this signature get the Hopper kernel when they are large enough."""
    device = device_of(a.q)
    sizes = internals.size_hint(a.q.shape[2]), internals.size_hint(a.v.shape[2])
    is_served = a.q.element_size() == 2 and not is_serving(a) and not has_bias(a)
    return device.nvidia and device.hopper and is_served and setting.serves(*sizes)


def _give_up_on_gluon(error: Exception) -> None:
    global _gluon_works
    _gluon_works = False
    message = f"torchnorm_ops runs its slower attention kernels, because Gluon failed: {error!r}"
    warnings.warn(message, stacklevel=1)


def _with_hopper(a: Forward, launch_triton: Launch) -> Launch:
    if not suits_hopper(a) or device_of(a.q).traced:
        return launch_triton
    head_size = max(a.q.shape[2], a.v.shape[2])
    device, may_split = device_of(a.q), a.causal and not isinstance(a, Backward)
    variants: dict[Any, Any] = {}

    def is_faster(mean_length: int, queries: int) -> bool:
        if may_split and tiling.is_small_batch(mean_length, queries, device):
            return False
        return setting.is_faster(head_size, mean_length, queries)

    def launch_faster(a: Forward, results: Any, empty: Empty) -> None:
        tokens, heads, _ = a.q.shape
        if _gluon_works and is_faster(launch.mean_length(a), queries=tokens * heads):
            try:
                from .hopper.launch import launch_hopper

                return launch_hopper(a, results, empty, variants)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Gluon is experimental, so a release may break in any way
                _give_up_on_gluon(error)
        launch_triton(a, results, empty)

    return launch_faster


def prepare_forward(a: Forward) -> Launch:
    return _with_hopper(a, launch.prepare_forward(a))


def prepare_backward(a: Backward) -> Launch:
    return _with_hopper(a, launch.prepare_backward(a))
