"""Group norm. The steps work on `[N, C, positions]`, whatever the memory format."""

import math

import torch
from torch import Tensor

from ..meta.group_norm import Backward, Forward, Gradients, Results
from .rows import activate, activate_grad, affine, arithmetic_dtype, standardize, standardize_grad


def _by_channel(a: Forward, image: Tensor) -> Tensor:
    image = image.movedim(a.channel_dim, 1).to(arithmetic_dtype(a.x.dtype))
    return image.reshape(image.shape[0], a.channels, math.prod(image.shape[2:]))


def _by_group(a: Forward, z: Tensor) -> Tensor:
    return z.reshape(z.shape[0], a.groups, a.channels // a.groups * z.shape[2])


def _like_x(a: Forward, z: Tensor) -> Tensor:
    return z.reshape(a.x.movedim(a.channel_dim, 1).shape).movedim(1, a.channel_dim)


def _gain_and_offset(a: Forward, x: Tensor) -> tuple[Tensor, Tensor]:
    """The four parameters as two, each of which broadcasts to x."""
    ones = torch.ones(a.channels, dtype=x.dtype, device=x.device)
    gain = affine(affine(ones, a.weight), a.scale, offset=1.0)
    offset = affine(affine(ones * 0, None, a.bias), a.scale, a.shift, offset=1.0)
    return gain[..., None], offset[..., None]


def results(a: Forward) -> Results:
    x = _by_channel(a, a.x)
    xhat, stats = standardize(_by_group(a, x), a.eps, center=True)
    z = affine(xhat.reshape(x.shape), *_gain_and_offset(a, x))
    of_each_channel = stats.mT[..., None].expand(-1, -1, -1, a.channels // a.groups)
    return Results(_like_x(a, activate(z, a.activation)), of_each_channel)


def gradients(a: Backward) -> Gradients:
    x, dz = _by_channel(a, a.x), _by_channel(a, a.dy)
    grouped_xhat, stats = standardize(_by_group(a, x), a.eps, center=True)
    xhat, (gain, offset) = grouped_xhat.reshape(x.shape), _gain_and_offset(a, x)
    if a.activation != "none":
        dz = activate_grad(dz, affine(xhat, gain, offset), a.activation)
    dx = standardize_grad(_by_group(a, dz * gain), grouped_xhat, stats, center=True)
    dgain, doffset = (dz * xhat).sum(2), dz.sum(2)
    dscale = affine(dgain, a.weight)
    return Gradients(
        x=_like_x(a, dx),
        weight=affine(dgain, a.scale, offset=1.0).sum(0),
        bias=affine(doffset, a.scale, offset=1.0).sum(0),
        scale=dscale if a.bias is None else dscale + affine(doffset, a.bias),
        shift=doffset,
    )
