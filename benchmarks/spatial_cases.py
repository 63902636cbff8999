"""Cases for the norms of images and videos. Group norm's bytes count two reads, which a large group needs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .case import Case, Workload
from .row_cases import Randn


def _image(randn: Randn, shape: Sequence[int], channels_last: bool) -> Tensor:
    return randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if channels_last else randn(*shape)


def group_norm(randn: Randn, shape: Sequence[int], channels_last: bool) -> Workload:
    x = _image(randn, shape, channels_last)
    return Workload(
        lambda ops, x, weight, bias: ops.group_norm(x, 32, weight, bias, silu=True),
        (x, randn(shape[1]), randn(shape[1])),
        (3 * x.nbytes, 5 * x.nbytes),
    )


def channel_norm(randn: Randn, shape: Sequence[int], channels_last: bool, center: bool = False) -> Workload:
    """As in ConvNeXt with `center`, and otherwise as in Wan's VAE."""
    x = _image(randn, shape, channels_last)
    return Workload(
        lambda ops, *inputs: ops.channel_norm(*inputs, center=center, silu=not center),
        (x, *[randn(shape[1]) for _ in range(1 + center)]),
        (2 * x.nbytes, 3 * x.nbytes),
    )


def cases(
    workload: Callable[..., Workload], shape: Sequence[int], clock: str = "graph", **options: Any
) -> list[Case]:
    randn = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    name = f"{workload.__name__} {'×'.join(map(str, shape))}"
    return [
        Case(
            name + ", channels-last" * channels_last,
            functools.partial(workload, randn, shape=shape, channels_last=channels_last, **options),
            clock=clock,
        )
        for channels_last in (False, True)
    ]


# Stable Diffusion XL at 1024×1024. Its UNet takes two samples for one image, and more in training.
UNET = [(320, 128), (960, 128), (640, 64), (1920, 64), (1280, 32), (2560, 32)]
VAE = [(512, 128), (512, 256), (512, 512), (256, 512), (256, 1024)]

SUITES = {
    "spatial": [
        *cases(group_norm, (1, 128, 1024, 1024)),
        *cases(channel_norm, (1, 96, 4, 480, 832)),
        *cases(channel_norm, (1, 384, 4, 240, 416)),
        *cases(channel_norm, (256, 128, 56, 56), center=True),
    ],
    "diffusion": [
        *[
            case
            for batch in (2, 16)
            for channels, side in UNET
            for case in cases(
                group_norm, (batch, channels, side, side), "short graph" if batch == 2 else "graph"
            )
        ],
        *[case for channels, side in VAE for case in cases(group_norm, (1, channels, side, side))],
    ],
}
