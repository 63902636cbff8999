"""`torch.jit.trace`, which records a public op as one node. Other calls never come here."""

import warnings
from collections.abc import Sequence
from inspect import Parameter
from typing import Any

import torch

from .. import internals
from ..meta.common import SymInt
from .schema import LIBRARY


def register(overload: Any, name: str, parameters: Sequence[Parameter], returns: str) -> None:
    """Alone, the tracer fails obscurely on an optional result, and freezes a size without a word."""
    record = torch.library.get_kernel(overload, internals.TRACER_KEY)
    sizes = [parameter.name for parameter in parameters if parameter.annotation is SymInt]

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if "?" in returns:
            raise RuntimeError(
                f"torch.jit.trace cannot record {name}, which has optional results: use torch.export.export"
            )
        if sizes:
            warnings.warn(
                f"torch.jit.trace keeps {' and '.join(sizes)} constant in {name}, "
                "even if taken from a tensor: to let them vary, use torch.export.export",
                torch.jit.TracerWarning,
                stacklevel=3,
            )
        return record.call_boxed(keys, *args, **kwargs)

    LIBRARY.impl(name, kernel, "Tracer", with_keyset=True)
