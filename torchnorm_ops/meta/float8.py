"""A residual add and a norm, whose result is quantized to float8 for the matmul after it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import check_at_least, check_group_size, check_operand, check_rows, check_shape, check_vectors
from .common import WHOLE_ROW, Empty, columns_a_group

LARGEST = 448.0  # in float8_e4m3fn
LEAST_SCALE = 1 / (LARGEST * 512)
NO_BACKWARD = "layer_norm_fp8 and rms_norm_fp8 serve inference and have no backward: call them under no_grad"
NO_TANGENTS = "layer_norm_fp8 and rms_norm_fp8 serve inference and have no forward-mode derivative"


@dataclass(slots=True)
class Forward:
    x: Tensor
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-6
    center: bool = True  # layer norm, or else RMS norm
    group_size: int = WHOLE_ROW
    power_of_two: bool = False
    weight_offset: float = 0.0


class Results(NamedTuple):
    q: Tensor
    scale: Tensor  # [groups, ...], since a private op's results are contiguous
    total: Tensor | None


def check(a: Forward) -> None:
    width, device = check_rows("x", a.x), a.x.device
    check_operand("residual", a.residual, device)
    check_vectors(width, device, weight=a.weight, bias=a.bias)
    check_at_least("eps", a.eps, 0)
    check_group_size(a.group_size, width)


def allocate(a: Forward, empty: Empty) -> Results:
    shape = a.x.shape
    if a.residual is not None:
        check_shape("residual", a.residual, shape)
    return Results(
        q=empty(shape, torch.float8_e4m3fn),
        scale=empty((shape[-1] // columns_a_group(a.group_size, shape[-1]), *shape[:-1]), torch.float32),
        total=None if a.residual is None else empty(shape, a.residual.dtype),
    )
