"""Autocast for the ops that multiply matrices. Norms need none: they accept mixed dtypes."""

import torch
from torch import Tensor

from ..meta.checks import check_allocated, check_dense, check_dtype


def is_autocast_on(x: Tensor) -> bool:
    """Whether autocast applies to this tensor."""
    if x.is_cuda and not torch.is_autocast_enabled("cuda"):  # the usual case, quickly
        return False
    device = x.device.type
    eligible = x.is_floating_point() and x.dtype != torch.float64 and torch.amp.is_autocast_available(device)
    return eligible and torch.is_autocast_enabled(device)


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `x` enters a matmul."""
    return torch.get_autocast_dtype(x.device.type) if is_autocast_on(x) else x.dtype


def cast(name: str, tensor: Tensor, dtype: torch.dtype, any_float: bool = False) -> Tensor:
    """Refuses what the cast would hide from the op's own checks, or crash on. `any_float` admits float8."""
    if tensor.dtype is dtype:  # `Tensor.to` takes a microsecond or two even then
        return tensor
    check_dense(name, tensor)
    if not any_float:
        check_dtype(name, tensor.dtype)
    check_allocated(name, tensor)
    return tensor.to(dtype)
