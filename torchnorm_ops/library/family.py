"""A family: a private op of kernels, its backward op, and the autograd formula that joins them."""

import functools
import importlib
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

from ..meta.common import allocate_gradients
from .autograd import Unsaved, register_gradient
from .kernel_op import KernelOp
from .lowering import EMBEDDED, Lowering
from .sharding import Rule


def from_kernels(path: str) -> Callable[..., Any]:
    """The function at that path in `kernels`, imported on first use: Triton is optional, and slow to load."""
    module, _, name = path.rpartition(".")
    load = functools.cache(lambda: importlib.import_module(f"..kernels.{module}", __package__))
    return lambda *arguments: getattr(load(), name)(*arguments)


def family(
    name: str,
    meta: ModuleType,
    reference: ModuleType,
    *,
    kernels: str,
    shard: Rule | None = None,
    lowering: Lowering = EMBEDDED,
    allocate_gradients: Callable[..., Any] = allocate_gradients,
    is_traceable: Callable[[Any], bool] = lambda a: True,
    no_gradient: Collection[str] = (),
    unsaved: Unsaved | None = None,
) -> tuple[KernelOp[Any, Any], KernelOp[Any, Any]]:
    """Registers the forward op of that name and its backward op, and returns both.

    `meta/__init__.py` says what the module `meta` holds. `reference` has `results` and `gradients`, and the
    module that `kernels` names has `prepare_forward` and `prepare_backward`. See `register_gradient` for the
    last two arguments.
    """
    forward = KernelOp(
        name,
        meta.Forward,
        meta.Results,
        check=meta.check,
        allocate=meta.allocate,
        formula=reference.results,
        prepare=from_kernels(f"{kernels}.prepare_forward"),
        is_traceable=is_traceable,
        lowering=lowering,
        shard=shard,
    )
    backward = KernelOp(
        f"{name}_backward",
        meta.Backward,
        meta.Gradients,
        allocate=allocate_gradients,
        formula=reference.gradients,
        prepare=from_kernels(f"{kernels}.prepare_backward"),
        is_traceable=is_traceable,
    )
    register_gradient(forward, backward, no_gradient=no_gradient, unsaved=unsaved)
    return forward, backward
