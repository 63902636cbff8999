"""Refusing values that the host cannot read, as in a graph of ATen ops, or should not wait for."""

import torch
from torch import Tensor

from .. import internals


def assert_all(holds: Tensor, message: str) -> None:
    """Raises on the CPU, and fails a device-side assertion on a GPU. Under `vmap` it covers all samples."""
    verdict = internals.under_transforms(holds).all().long()
    if internals.is_packaged(verdict):
        # On a GPU, Inductor first runs the kernels on made-up inputs, and makes up a large number for this.
        # On the CPU, this ends the OpenMP region of the op before, inside which an error would abort.
        verdict = torch.full_like(verdict, verdict.item())
    internals.assert_on_device(verdict, message)


def require_all(holds: Tensor, message: str, values: Tensor) -> None:
    """`assert_all`, but an eager call on the CPU also names the first of the values that fails."""
    if not (holds.is_cpu and internals.is_plain_eager((holds,))):
        assert_all(holds, message)
    elif not holds.all():
        place = (~holds).nonzero()[0].tolist()
        raise RuntimeError(f"{message}, got {int(values[tuple(place)])}" + f" at {place}" * bool(place))
