"""The values that a module's code reads, in the module or outside it. A probe holds only while they stay."""

import dis
import enum
import functools
import inspect
import math
import sys
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .bytecode import fingerprint, instructions

# The attributes and keys that lead from a module's class to a value outside it, such as a global variable.
# Unlike a reference to that variable, a path can be copied and pickled with the module.
Path = tuple[str | int, ...]
Settings = tuple[tuple[str | Path, Any], ...]  # the key is a path, or the name of the module's attribute


class Attribute(enum.Enum):
    ABSENT = enum.auto()  # the value of a setting that a module looks for, and does not have


def is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(isinstance(item, int) for item in value)
    functions = FunctionType | BuiltinFunctionType | functools.partial  # such as an activation
    return value is None or isinstance(value, int | float | str | enum.Enum | torch.dtype | functions)


def frozen(setting: Any) -> Any:
    if isinstance(setting, MethodType):
        return setting.__func__
    return tuple(setting) if isinstance(setting, list) else setting


def has_settings(module: nn.Module, settings: Settings) -> bool:
    for key, probed in settings:
        now = (
            frozen(getattr(module, key, Attribute.ABSENT)) if isinstance(key, str) else _at(type(module), key)
        )
        if isinstance(now, Tensor) or now != probed:
            return False
    return True


def read_outside(kind: type) -> dict[Path, Any]:
    """What its `forward` and its helpers name: globals, closure variables, and their attributes and keys."""
    # Counted from the end, so that a fused subclass has the same paths.
    bases = enumerate(reversed(kind.__mro__), start=1)
    classes = {("__mro__", -place, "__dict__"): vars(base) for place, base in bases if base is not nn.Module}
    seen: set[Any] = set()

    def read_by(path: Path, function: FunctionType) -> Iterator[tuple[Path, Any]]:
        if function in seen:
            return
        seen.add(function)
        package = function.__globals__.get("__name__", "").partition(".")[0]
        if package == "torch" or package in sys.stdlib_module_names:
            if isinstance(inner := vars(function).get("__wrapped__"), FunctionType):  # it is a decorator's
                yield from read_by((*path, "__wrapped__"), inner)
            return
        steps = list(instructions(function.__code__))
        loaded = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
        names = sorted({step.argval for step in steps if step.opcode in dis.hasname})
        keys = [step.argval for step in steps if step.opcode in dis.hasconst and type(step.argval) is str]
        starts = [(*path, "__globals__", name) for name in loaded if name in function.__globals__]
        starts += [(*path, "__closure__", i, "cell_contents") for i in range(len(function.__closure__ or ()))]
        for home, members in classes.items():
            starts += [(*home, name) for name in names if hasattr(members.get(name), "__get__")]
        for start in starts:
            yield from follow(start, names, keys, ())

    def follow(path: Path, names: list[str], keys: list[str], holders: tuple[int, ...]) -> Iterator[Any]:
        value = _find(kind, path)
        if id(value) in holders or value is math or _is_of_torch(value):
            return
        yield path, _described(value)
        if isinstance(value, FunctionType):
            yield from read_by(path, value)
        elif not is_plain(value) and not isinstance(value, Tensor):
            has = [name for name in (*names, "fget", "__func__") if _has(value, name)]  # of a property too
            for step in keys if isinstance(value, Mapping) else has:
                yield from follow((*path, step), names, keys, (*holders, id(value)))

    home = [home for home, members in classes.items() if "forward" in members][-1]
    return dict(read_by((*home, "forward"), classes[home]["forward"]))


def _is_of_torch(value: Any) -> bool:
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "torch"


def _has(holder: Any, name: str) -> bool:
    return inspect.getattr_static(holder, name, Attribute.ABSENT) is not Attribute.ABSENT


@torch.compiler.assume_constant_result  # strict export cannot trace a function's insides
def _at(kind: type, path: Path) -> Any:
    return _described(_find(kind, path))


def _find(value: Any, path: Path) -> Any:
    try:
        for step in path:
            if isinstance(value, Mapping):
                value = value.get(step, Attribute.ABSENT)
            else:
                value = getattr(value, step) if isinstance(step, str) else value[step]
    except (AttributeError, IndexError, TypeError, ValueError):  # the last from an empty cell
        return Attribute.ABSENT
    return value


def _described(value: Any) -> Any:
    """By data that can be pickled, as a lambda or a config may not be."""
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    if isinstance(value, nn.Module):
        return type(value).__qualname__, *value.parameters(), *value.buffers()
    if isinstance(value, FunctionType):
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).items()]
        return fingerprint(value.__code__), _described(defaults)
    if isinstance(value, functools.partial):
        return _described([value.func, *value.args, *value.keywords.items()])
    if isinstance(value, Tensor) or (is_plain(value) and not callable(value)):
        return value
    return getattr(value, "__qualname__", type(value).__qualname__)
