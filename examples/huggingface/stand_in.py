"""Runs a module's code on tensors of the probe's choosing, and never touches the module."""

import contextlib
import inspect
import random
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .settings import Attribute, Path, frozen, is_plain, read_outside
from .watch import Watcher


class Mismatch(Exception):
    """Says why a module is left as it is."""


class OtherDimension(Mismatch):
    def __str__(self) -> str:
        return "it works along another dimension than the last"


class Refused(Mismatch):
    """The module raised an error, which rules out only that kind of call."""


@dataclass(frozen=True)
class Blueprint:
    """All that a probe may know of a module. So one probe serves every module with the same blueprint."""

    kind: type[nn.Module]
    parameters: tuple[tuple[str, tuple[int, ...]], ...]  # no values: they may be all ones, or offloaded
    settings: tuple[tuple[str, Any], ...]
    withheld: frozenset[str]  # what could change between calls: the mode, buffers and other objects

    @classmethod
    def of(cls, module: nn.Module, kind: type[nn.Module]) -> "Blueprint":
        parameters, settings, withheld = [], [], {"__dict__"}
        attributes = {**_class_attributes(kind), **vars(module), **module._buffers, **module._parameters}
        for name, value in attributes.items():
            if name in module._parameters and value is not None:
                # DeepSpeed's ZeRO-3 empties a parameter between calls.
                parameters.append((name, tuple(getattr(value, "ds_shape", value.shape))))
            elif name not in ("training", "forward") and is_plain(value):
                settings.append((name, frozen(value)))
            else:
                withheld.add(name)
        return cls(kind, tuple(parameters), tuple(settings), frozenset(withheld))


def _class_attributes(kind: type[nn.Module]) -> dict[str, Any]:
    """The data that it adds to `nn.Module`, without methods and properties."""
    names = [name for name in dir(kind) if not name.startswith("__") and not hasattr(nn.Module, name)]
    found = {name: inspect.getattr_static(kind, name) for name in names}
    return {name: value for name, value in found.items() if not hasattr(value, "__get__")}


class Unannounced:
    """As a subclass's first base, it keeps the subclass out of any registry that the other base fills."""

    def __init_subclass__(cls, **options: Any) -> None:
        pass


class StandIn:
    def __init__(self, blueprint: Blueprint, allowed: Collection[str] | None = None) -> None:
        self.allowed = allowed
        self.blueprint, self.arguments = blueprint, _argument_names(blueprint.kind)
        self._members: dict[str, Any] = {}
        settings = dict(blueprint.settings)
        # Those of the class all count, since `type(self).eps` reads one unseen.
        self.settings_read: dict[str | Path, Any] = {
            name: settings[name] for name in _class_attributes(blueprint.kind) if name in settings
        }
        for path, value in read_outside(blueprint.kind).items():
            if any(isinstance(leaf, Tensor) for leaf in tree_leaves(value)):
                raise Mismatch("it reads a tensor from outside the module, which may change between calls")
            self.settings_read[path] = value

        def read(module: nn.Module, name: str) -> Any:
            if name in blueprint.withheld:
                raise Mismatch(f"it reads `{name}`, which may change between calls")
            if name in settings:
                return self.settings_read.setdefault(name, settings[name])
            if name in self._members:
                return self._members[name]
            value = object.__getattribute__(module, name)
            if isinstance(value, FunctionType | MethodType):  # a helper, which may be replaced
                self.settings_read[name] = frozen(value)
            return value

        def miss(module: nn.Module, name: str) -> None:
            self.settings_read[name] = Attribute.ABSENT
            raise AttributeError(name)

        def write(module: nn.Module, name: str, value: Any) -> None:
            raise Mismatch(f"it writes to its attribute `{name}`")

        watchers = {"__getattribute__": read, "__getattr__": miss, "__setattr__": write}
        first = () if issubclass(blueprint.kind, Unannounced) else (Unannounced,)
        watched = type(blueprint.kind.__name__, (*first, blueprint.kind), watchers)
        self._module: nn.Module = object.__new__(watched)

    def __call__(
        self, x: Tensor, gate: Tensor | None, members: dict[str, Any], may_write: bool = False
    ) -> Tensor:
        """The members take the place of the module's parameters and children."""
        self._members = members
        keywords = dict.fromkeys(self.arguments[1:], gate)
        given = [x, gate, *members.values()]
        x = x.clone() if may_write else x
        out = guarded(lambda: self.blueprint.kind.forward(self._module, x, **keywords), given, self.allowed)
        if not isinstance(out, Tensor) or out.shape != x.shape or not out.is_floating_point():
            raise Mismatch("its result is not a tensor like its input")
        return out


def guarded(call: Callable[[], Any], given: Sequence[Any], allowed: Collection[str] | None) -> Any:
    """Runs code that should only compute a result, by the `allowed` ops. `given` starts with its input."""
    tensors = [value for value in given if isinstance(value, Tensor)]
    versions, random_state = [tensor._version for tensor in tensors], _random_state()
    try:
        with Watcher(allowed) as watcher:
            out = call()
    except Mismatch:
        raise
    except Exception as error:
        x, cause = given[0], f"{type(error).__name__}: {error}".splitlines()[0]
        raise Refused(f"on a {x.device.type} input of shape {list(x.shape)}, it raises {cause}") from error
    if _random_state() != random_state:
        raise Mismatch("it draws random numbers")
    if [tensor._version for tensor in tensors] != versions:
        raise Mismatch("it writes to its input or its parameters")
    if watcher.objection:
        raise Mismatch(watcher.objection)
    return out


def _argument_names(kind: type[nn.Module]) -> tuple[str, ...]:
    if not inspect.isfunction(inspect.getattr_static(kind, "forward")):
        raise Mismatch("its forward is not a method")
    _, *arguments = inspect.signature(kind.forward).parameters.values()
    named = [
        argument
        for argument in arguments
        if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
    ]
    if len(named) not in (1, 2) or any(gate.default not in (None, gate.empty) for gate in named[1:]):
        raise Mismatch("its arguments are not an input and at most a gate")
    return tuple(argument.name for argument in named)


def _random_state() -> tuple[Any, ...]:
    return torch.get_rng_state().numpy().tobytes(), random.getstate()


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Keeps the caller's modes from the probes, and the probes from the caller's hooks and generators."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.device("cpu"))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        # A norm may build a module as it runs, such as its gate's activation, and that fires global hooks.
        for name, hooks in vars(nn.modules.module).items():
            if name.startswith("_global_") and name.endswith("_hooks"):
                stack.enter_context(mock.patch.dict(hooks, clear=True))
        yield
