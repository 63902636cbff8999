"""A residual add and a norm, whose result is quantized to float8."""

from typing import Any

import torch
from torch import Tensor

from ..internals import forward_ad_active
from ..meta.float8 import LARGEST, LEAST_SCALE, NO_BACKWARD, NO_TANGENTS, Forward, Results
from .rows import affine, arithmetic_dtype, in_groups, narrowed, standardize


class _Refusal(torch.autograd.Function):
    """`torch.func` and forward mode differentiate this formula, and so never meet the op's own refusal."""

    generate_vmap_rule = True

    @staticmethod
    def forward(z: Tensor) -> Tensor:
        return z.clone()

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def backward(*_: Any) -> None:
        raise RuntimeError(NO_BACKWARD)

    @staticmethod
    def jvp(*_: Any) -> None:
        raise RuntimeError(NO_TANGENTS)


def _without_derivatives(z: Tensor) -> Tensor:
    """Inside `vmap`, a tensor does not show whether it needs one."""
    return _Refusal.apply(z) if torch.is_grad_enabled() or forward_ad_active() else z


def _up_to_a_power_of_two(scale: Tensor) -> Tensor:
    nearest = scale.log2().round().exp2()  # a logarithm is too coarse to show what is just above a power
    return torch.where(nearest < scale, 2 * nearest, nearest)


def results(a: Forward) -> Results:
    z, total = a.x.to(arithmetic_dtype(a.x.dtype)), None
    if a.residual is not None:
        z = total = _without_derivatives(narrowed(z + a.residual.to(z.dtype), a.residual.dtype))
    xhat, _ = standardize(z, a.eps, a.center)
    y = _without_derivatives(narrowed(affine(xhat, a.weight, a.bias, a.weight_offset), a.x.dtype))
    groups = in_groups(y, a.group_size)
    # On a GPU, PyTorch would multiply by the reciprocal of a Python number.
    scale = (groups.abs().amax(-1) / groups.new_full((), LARGEST)).float().clamp(min=LEAST_SCALE)
    if a.power_of_two:
        scale = _up_to_a_power_of_two(scale)
    return Results((groups / scale.unsqueeze(-1)).reshape(y.shape), scale.movedim(-1, 0), total)
