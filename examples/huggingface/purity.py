"""Reads a function's bytecode, to see that it only computes, and later that it has not been replaced."""

import builtins
import dis
import inspect
import math
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .activation import why_called
from .source import nested_code
from .stand_in import Mismatch

IMPURE_NAMES = ("distributed", "ops", "data", "requires_grad", "is_grad_enabled", "is_inference_mode_enabled")
Helpers = tuple[
    tuple[Any, str, Any], ...
]  # a function, the name of a global function that it calls, and that one


class PureFunction:
    def __init__(self, callee: Any) -> None:
        self.callee, self.identity = callee, _identity(_function_of(callee))
        self.helpers = helpers_of(_function_of(callee))

    def is_still(self, callee: Any) -> bool:
        return are_in_place(self.helpers) and _identity(_function_of(callee)) == self.identity


def helpers_of(function: Any) -> Helpers:
    """Raises `Mismatch` if the function could do more than compute, or if its result could change unseen."""
    return tuple(_helpers(function, []))


def are_in_place(helpers: Helpers) -> bool:
    return all(caller.__globals__.get(name) is helper for caller, name, helper in helpers)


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
    for instruction in _instructions(function.__code__):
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


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for part in (code, *nested_code(code)):
        yield from dis.get_instructions(part)
