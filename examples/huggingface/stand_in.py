"""Runs a module's code on tensors of the probe's choosing, and never touches the module."""

import contextlib
import enum
import inspect
import random
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from .formula import frozen


class Mismatch(Exception):
    """Says why a module is left as it is."""


class Refused(Mismatch):
    """The module raised an error, which rules out only that kind of call."""


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(isinstance(item, int) for item in value)
    return value is None or isinstance(value, int | float | str | enum.Enum | torch.dtype)


@dataclass(frozen=True)
class Blueprint:
    """All that a probe may know of a module. So one probe serves every module with the same blueprint."""

    kind: type[nn.Module]
    parameters: tuple[tuple[str, tuple[int, ...]], ...]  # no values: they may be all ones, or offloaded
    settings: tuple[tuple[str, Any], ...]
    withheld: frozenset[str]  # what could change between calls: the mode, buffers and other objects

    @classmethod
    def of(cls, module: nn.Module) -> "Blueprint":
        parameters, settings, withheld = [], [], set()
        for name, value in (vars(module) | module._buffers | module._parameters).items():
            if name in module._parameters and value is not None:
                parameters.append((name, tuple(value.shape)))
            elif name != "training" and _is_plain(value):
                settings.append((name, frozen(value)))
            else:
                withheld.add(name)
        return cls(type(module), tuple(parameters), tuple(settings), frozenset(withheld))


class StandIn:
    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint, self.arguments = blueprint, _argument_names(blueprint.kind)
        self.settings_read: dict[str, Any] = {}
        self._parameters: dict[str, Tensor] = {}
        settings = dict(blueprint.settings)

        def read(module: nn.Module, name: str) -> Any:
            if name in blueprint.withheld:
                raise Mismatch(f"it reads `{name}`, which may change between calls")
            if name in settings:
                return self.settings_read.setdefault(name, settings[name])
            return (
                self._parameters[name] if name in self._parameters else object.__getattribute__(module, name)
            )

        def write(module: nn.Module, name: str, value: Any) -> None:
            raise Mismatch(f"it writes to its attribute `{name}`")

        watched = type(
            blueprint.kind.__name__, (blueprint.kind,), {"__getattribute__": read, "__setattr__": write}
        )
        self._module: nn.Module = object.__new__(watched)

    def __call__(self, x: Tensor, gate: Tensor | None, parameters: dict[str, Tensor]) -> Tensor:
        given = [x, *parameters.values(), *([] if gate is None else [gate])]
        versions, random_state = [tensor._version for tensor in given], _random_state()
        self._parameters = parameters
        try:
            out = self.blueprint.kind.forward(self._module, x, **dict.fromkeys(self.arguments[1:], gate))
        except Mismatch:
            raise
        except Exception as error:
            raise Refused(f"it raises {type(error).__name__} on an input of shape {list(x.shape)}") from error
        if _random_state() != random_state:
            raise Mismatch("it draws random numbers")
        if [tensor._version for tensor in given] != versions:
            raise Mismatch("it writes to its input or its parameters")
        if not isinstance(out, Tensor) or out.shape != x.shape or not out.is_floating_point():
            raise Mismatch("its result is not a tensor like its input")
        return out


def _argument_names(kind: type[nn.Module]) -> tuple[str, ...]:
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
