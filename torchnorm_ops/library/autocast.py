"""Autocast for the ops that multiply matrices. Norms need none: they accept mixed dtypes."""

import torch
from torch import Tensor


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `x` enters a matrix product."""
    device = x.device.type
    eligible = x.is_floating_point() and x.dtype != torch.float64 and torch.amp.is_autocast_available(device)
    return torch.get_autocast_dtype(device) if eligible and torch.is_autocast_enabled(device) else x.dtype


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to` takes the host a microsecond or two even when it has nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)
