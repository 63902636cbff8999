"""The norms of images and videos, which are `[N, C, ...]` in either memory format.

A private op's results are contiguous. So a channels-last input goes to it as a view with the channels last,
and the same view of the result gives the format back, to the result and to the gradient.
"""

from typing import Any

from torch import Tensor

from ..internals import is_constant, surely
from ..library.family import family
from ..library.public import public_op
from ..library.sharding import Rule
from ..meta import channel_norm as channel_meta
from ..meta import group_norm as group_meta
from ..meta import norm as norm_meta
from ..meta.channels import check_channels
from ..reference import channel_norm as channel_reference
from ..reference import group_norm as group_reference
from .norm import norm


def _has_fixed_sizes(a: Any) -> bool:
    """Otherwise a graph calls the op, whose kernels can then count on each image's alignment."""
    return all(map(is_constant, a.x.shape[1:]))


_by_group, _ = family(
    "_group_norm",
    group_meta,
    group_reference,
    kernels="spatial.group_launch",
    shard=Rule(("x", "scale", "shift"), lambda a, dim: dim == 0, statistics=("stats",)),
    is_traceable=_has_fixed_sizes,
)
_by_position, _ = family(
    "_channel_norm",
    channel_meta,
    channel_reference,
    kernels="spatial.channel_norm",
    shard=Rule(("x",), lambda a, dim: dim != 1, statistics=("stats",)),
    is_traceable=_has_fixed_sizes,
)


def _is_channels_last(x: Tensor) -> bool:
    return x.shape[1] > 1 and surely(x.stride(1) == 1)


@public_op("group_norm")
def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    silu: bool = False,
) -> Tensor:
    """F.group_norm(x, num_groups, weight, bias, eps)·(1 + scale) + shift, and with `silu` its silu."""
    channels = int(check_channels(x))
    is_last = _is_channels_last(x)
    a = group_meta.Forward(
        x.movedim(1, -1) if is_last else x,
        channels,
        num_groups,
        weight,
        bias,
        scale,
        shift,
        eps=eps,
        activation="silu" if silu else "none",
        channels_last=is_last,
    )
    y = _by_group(a).y
    return y.movedim(-1, 1) if is_last else y


@public_op("channel_norm")
def channel_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    center: bool = True,
    silu: bool = False,
) -> Tensor:
    """LN or, unless `center`, RMS over dimension 1, then ·weight + bias, and with `silu` its silu."""
    channels, activation = int(check_channels(x)), "silu" if silu else "none"
    if _is_channels_last(x):
        y = norm(norm_meta.Forward(x.movedim(1, -1), weight, bias, eps, center, activation)).y
        return y.movedim(-1, 1)
    return _by_position(channel_meta.Forward(x, channels, weight, bias, eps, center, activation)).y
