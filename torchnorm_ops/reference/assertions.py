"""Refusing values that the host cannot read, as in a graph of ATen ops, or should not wait for."""

import torch
from torch import Tensor

from .. import internals


def assert_all(holds: Tensor, message: str) -> None:
    """Raises on the CPU, and fails a device-side assertion on a GPU. Under `vmap` it covers all samples."""
    verdict = internals.under_transforms(holds).all().long()
    if internals.is_packaged(verdict) and not verdict.is_cpu:
        # Inductor first runs a package's kernels on made-up inputs. For this number, it makes up a large one.
        verdict = torch.full_like(verdict, verdict.item())
    internals.assert_on_device(verdict, message)
