"""Group norm, over the channels of a group and all their positions."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .channels import check_channel_count, check_channels
from .checks import check_at_least, check_operand, check_shape, check_vectors
from .common import Empty, Needs, PerRow


@dataclass(slots=True)
class Forward:
    x: PerRow  # [N, C, ...], or with `channels_last` [N, ..., C]
    channels: int
    groups: int
    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    eps: float = 1e-5
    activation: str = "none"  # or "silu"
    channels_last: bool = False

    @property
    def channel_dim(self) -> int:
        return -1 if self.channels_last else 1


class Results(NamedTuple):
    y: Tensor
    stats: Tensor  # [N, 2, C]: 1/σ and the mean of each channel's group


@dataclass(slots=True, kw_only=True)
class Backward(Forward):
    stats: Tensor
    dy: PerRow
    needs: Needs


class Gradients(NamedTuple):
    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    scale: Tensor | None
    shift: Tensor | None


def check(a: Forward) -> None:
    check_channels(a.x, a.channel_dim)
    check_at_least("num_groups", a.groups, 1)
    if a.channels % a.groups:
        raise RuntimeError(f"num_groups must divide the {a.channels} channels of x, got {a.groups}")
    check_vectors(a.channels, a.x.device, weight=a.weight, bias=a.bias)
    check_operand("scale", a.scale, a.x.device)
    check_operand("shift", a.shift, a.x.device)
    check_at_least("eps", a.eps, 0)


def allocate(a: Forward, empty: Empty) -> Results:
    shape = a.x.shape
    check_channel_count(a.x, a.channel_dim, a.channels)
    for name, modulator in (("scale", a.scale), ("shift", a.shift)):
        if modulator is not None:
            check_shape(name, modulator, (shape[0], a.channels))
    return Results(empty(shape, a.x.dtype), empty((shape[0], 2, a.channels), torch.float32))
