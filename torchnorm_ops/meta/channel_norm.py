"""A layer or RMS norm over dimension 1, for tensors whose channels are not last in memory."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .channels import check_channel_count, check_channels
from .checks import check_at_least, check_vectors
from .common import Empty, Needs, PerRow, empty_stats


@dataclass(slots=True)
class Forward:
    x: PerRow  # [N, C, ...]
    channels: int
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-6
    center: bool = True  # layer norm, or else RMS norm
    activation: str = "none"  # or "silu"


class Results(NamedTuple):
    y: Tensor
    stats: Tensor


@dataclass(slots=True, kw_only=True)
class Backward(Forward):
    stats: Tensor
    dy: PerRow
    needs: Needs


class Gradients(NamedTuple):
    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def check(a: Forward) -> None:
    check_channels(a.x)
    check_vectors(a.channels, a.x.device, weight=a.weight, bias=a.bias)
    check_at_least("eps", a.eps, 0)


def allocate(a: Forward, empty: Empty) -> Results:
    check_channel_count(a.x, 1, a.channels)
    return Results(empty(a.x.shape, a.x.dtype), empty_stats(empty, a.x.numel() // a.channels, a.center))
