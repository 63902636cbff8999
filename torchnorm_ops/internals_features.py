"""The private PyTorch APIs behind nested tensors and `torch.jit.trace`."""

from typing import Any

import torch
from torch import Tensor
from torch.nested._internal import nested_tensor
from torch.nested._internal import ops as jagged_ops

from .internals import not_a_compile_target

TRACER_KEY = torch._C._dispatch_key_parse("Tracer")


def ragged_dim(jagged: Any) -> int:
    return jagged._ragged_idx


def nest_like(jagged: Any, values: Tensor) -> Tensor:
    """A view of `values` with that tensor's structure. The public constructor refuses to be traced."""
    return torch._nested_view_from_jagged(
        values,
        offsets=jagged.offsets(),
        dummy=nested_tensor._nt_view_dummy(),
        lengths=jagged.lengths(),
        ragged_idx=jagged._ragged_idx,
        min_seqlen=jagged._min_seqlen_tensor,
        max_seqlen=jagged._max_seqlen_tensor,
    )


def exempt_from_jagged_overrides(namespace: str) -> None:
    """A jagged tensor takes any function named `rms_norm` for PyTorch's, and rejects its arguments."""
    override = jagged_ops.jagged_torch_function

    @not_a_compile_target
    def unless_ours(func: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(func, "__module__", None) == f"torch._ops.{namespace}":
            raise NotImplementedError  # which means "no override"
        return override(func, *args, **kwargs)

    jagged_ops.jagged_torch_function = unless_ours
