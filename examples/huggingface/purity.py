"""Reads a function's bytecode, to see that it only computes, and later that it has not been replaced."""

import builtins
import inspect
import math
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .activation import why_called
from .bytecode import instructions
from .stand_in import Mismatch

IMPURE_NAMES = ("distributed", "ops", "data", "requires_grad", "is_grad_enabled", "is_inference_mode_enabled")


class PureFunction:
    def __init__(self, callee: Any) -> None:
        self.callee, self.identity = callee, _identity(_function_of(callee))
        self.helpers = check_purity(_function_of(callee))

    def is_still(self, callee: Any) -> bool:
        are_in_place = all(caller.__globals__.get(name) is helper for caller, name, helper in self.helpers)
        return are_in_place and _identity(_function_of(callee)) == self.identity


def check_purity(function: Any) -> list[tuple[Any, str, Any]]:
    """Raises `Mismatch` if the function could do more than compute, or if its result could change unseen.

    Returns each global function that it reaches, after its caller and the name that the caller uses.
    """
    return list(_helpers(function, []))


def _function_of(callee: Any) -> Any:
    """The `kernels` package wraps some functions of transformers in a module, so that it can replace them."""
    if isinstance(callee, nn.Module) and hasattr(callee, "kernel_layer_name") and not why_called(callee):
        cells = type(callee).forward.__closure__ or ()
        return next((cell.cell_contents for cell in cells if inspect.isfunction(cell.cell_contents)), None)
    return callee


def has_a_hub_kernel(module: Any) -> bool:
    """Whether that package has replaced one for this module."""
    return any(map(why_called, vars(module).get("_kernel_funcs", {}).values()))


def _identity(function: Any) -> tuple[Any, ...]:
    """A function that is defined inside `forward` is a new object on each call."""
    if not isinstance(function, FunctionType):
        return ()
    return function.__code__, function.__defaults__, function.__kwdefaults__, id(function.__globals__)


def _helpers(function: Any, seen: list[Any]) -> Iterator[tuple[Any, str, Any]]:
    if not isinstance(function, FunctionType) or function.__closure__:
        raise Mismatch("it is not a plain function")
    if function in seen:
        return
    seen.append(function)
    for instruction in instructions(function.__code__):
        name = instruction.argval
        if instruction.opname in ("STORE_GLOBAL", "STORE_ATTR", "IMPORT_NAME") or name in IMPURE_NAMES:
            raise Mismatch(f"it uses `{name}`")
        if instruction.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(name)
            if isinstance(value, FunctionType):
                yield function, name, value
                yield from _helpers(value, seen)
            elif not (
                _is_pure_builtin(name) if value is None else id(value) in map(id, (torch, nn, F, math))
            ):
                raise Mismatch(f"it reads `{name}`, which may change between calls")


def _is_pure_builtin(name: str) -> bool:
    return isinstance(getattr(builtins, name, None), type) or name in ("len", "min", "max", "isinstance")
