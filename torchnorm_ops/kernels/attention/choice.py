"""Which kernel serves a call: the Hopper kernel where it is faster, and otherwise the portable kernels."""

import dataclasses

from torch import Tensor

from ... import backends, internals
from ...meta.common import Launch, PerRow
from ...meta.hstu.attention import Backward, Extras, Forward
from ...meta.hstu.paged import Attend
from ..runtime.device import device_of
from ..runtime.fallback import with_fallback
from ..runtime.launcher import at_least, building
from .hopper import setting
from .portable import launch
from .work import tiling

_HOPPER_EXTRAS = ("key_ranges",)  # it declines a call with any other, so a new one cannot be ignored
_OTHER_EXTRAS = [f for f in dataclasses.fields(Extras) if f.name not in _HOPPER_EXTRAS]
_OTHER_TENSORS = [f.name for f in _OTHER_EXTRAS if f.type in (Tensor | None, PerRow | None)]
_OTHER_NUMBERS = [f for f in _OTHER_EXTRAS if f.name not in _OTHER_TENSORS]


def _why_not_its_numbers(a: Forward) -> str | None:
    """Asked on every call, since a float's value is no part of the key."""
    return next((f"it has {f.name}" for f in _OTHER_NUMBERS if getattr(a, f.name) != f.default), None)


def why_not_hopper(a: Forward) -> str | None:
    """For all calls with this one's key, whatever their lengths."""
    device = device_of(a.q)
    if not (device.nvidia and device.hopper):
        return "the GPU is not a Hopper"
    if a.q.element_size() != 2:
        return "its dtype is not of 16 bits"
    if isinstance(a, Attend):
        return "it attends over a paged cache"
    if not setting.serves(internals.size_hint(a.q.shape[2]), internals.size_hint(a.v.shape[2])):
        return "its head sizes are not multiples of 8, with one above 32"
    return next((f"it has {name}" for name in _OTHER_TENSORS if getattr(a, name) is not None), None)


def _is_forward_of_few_queries(a: Forward) -> bool:
    """A graph goes by its first call, so that serving keeps its embedded kernels."""
    is_forward = a.cached and not isinstance(a, Backward)
    return is_forward and tiling.serving_class(launch.mean_length(a)) == "few queries"


def is_traceable(a: Forward) -> bool:
    """Where the bias tables' gradients go depends on the times, so Inductor would take those for written."""
    may_get_hopper = "hopper_attention" not in backends.DISABLED and not (
        why_not_hopper(a) or _why_not_its_numbers(a) or _is_forward_of_few_queries(a)
    )
    return not may_get_hopper and not (isinstance(a, Backward) and a.trains_a_table)


def _with_hopper(a: Forward, launch_portable: Launch, subject: str) -> Launch:
    device, head_size = device_of(a.q), max(internals.size_hint(t.shape[2]) for t in (a.q, a.v))
    is_backward = isinstance(a, Backward)
    may_split = not is_backward and (a.causal or a.cached)

    def why_not_this_call(a: Forward) -> str | None:
        if _OTHER_NUMBERS and (reason := _why_not_its_numbers(a)):
            return reason
        tokens, heads, _ = a.q.shape
        mean_length, queries = launch.mean_length(a), tokens * heads
        mean_keys = launch.mean_length(a, of_keys=True) if a.cached else mean_length
        if _is_forward_of_few_queries(a):
            return "its sequences have too few queries"
        if may_split and tiling.is_small_batch(mean_keys, queries, device):
            return "a batch this small is faster with its keys split"
        # Most of backward goes by tiles of keys, however few the queries. But a descriptor needs a row.
        if a.cached and is_backward and tokens > 0:
            mean_length = mean_keys
            queries = at_least(queries, (a.seq_offsets.shape[0] - 1) * heads * setting.ROWS)
        is_faster = setting.is_faster(head_size, mean_length, queries * mean_keys)
        return None if is_faster else "its sequences are too short or too few"

    def prepare_hopper(a: Forward) -> Launch:
        with building():  # Gluon is experimental, so a release may not even import our code
            from .hopper.launch import prepare
        return prepare(a)

    return with_fallback(
        "hopper_attention",
        subject=subject,
        why_never=why_not_hopper(a) or ("Inductor cannot embed it" if device.traced else None),
        why_not=why_not_this_call,
        prepare=prepare_hopper,
        otherwise=launch_portable,
    )


def prepare_forward(a: Forward) -> Launch:
    return _with_hopper(a, launch.prepare_forward(a), "attention")


def prepare_backward(a: Backward) -> Launch:
    return _with_hopper(a, launch.prepare_backward(a), "attention's backward")
