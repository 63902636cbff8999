"""Turns a norm into a subclass of itself, with the same name, that runs on the ops."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .formula import Match
from .probe import recognize
from .stand_in import Blueprint, Mismatch


class Fused(nn.Module):
    """Only `forward` changes. The object stays, with its hooks, its attributes and all who share it."""

    original_class: type[nn.Module]
    probed_forward: Callable[..., Any]
    fused_match: Match | None = None  # a module that `type(norm)(...)` builds has not been probed

    def fused_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        own_forward, match, out = self.original_class.forward, self.fused_match, None
        # A trace is for TorchScript or the legacy ONNX exporter, where the ops may be unknown.
        if match is not None and own_forward is type(self).probed_forward and not torch.jit.is_tracing():
            out = match.run(self, args, kwargs)
        return own_forward(self, *args, **kwargs) if out is None else out

    def probe_on(self, gpu: torch.device) -> None:
        """Adds the GPU's roundings to the match, which all norms of one blueprint share."""
        match = self.fused_match
        if match is None or match.has_run_on(gpu) or not match.has_the_settings_of(self):
            return
        with contextlib.suppress(Mismatch):
            found = recognize(Blueprint.of(self, self.original_class), gpu)
            if replace(found, roundings=match.roundings) == match:
                match.roundings.update(found.roundings)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to` and `cuda` come here. A norm may have no parameter that would show where it goes."""
        moved = fn(torch.empty(0, device="cpu"))
        if type(moved) is Tensor and moved.is_cuda:
            self.probe_on(moved.device)
        return super()._apply(fn, recurse)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle would find the original class under this one's name."""
        state = self.__getstate__()
        if self.original_class.forward is not type(self).probed_forward:
            state["fused_match"] = None
        return _new_fused, (self.original_class,), state


def _forward(self: Fused, /, *args: Any, **kwargs: Any) -> Any:
    return self.fused_forward(args, kwargs)


@functools.cache
def _fused_class(original: type, own_forward: Any) -> type[Fused]:
    """It has the original's names, by which quantizers and converters know what a norm computes."""
    # With the original's source and globals, `torch.jit.script` compiles the module's own code.
    forward = functools.wraps(own_forward)(FunctionType(_forward.__code__.replace(), own_forward.__globals__))
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {"original_class": original, "probed_forward": own_forward, "forward": forward}
    members["__jit_ignored_attributes__"] = [
        "fused_match",
        *getattr(original, "__jit_ignored_attributes__", ()),
    ]
    return type(original.__name__, (Fused, original), names | members)


def _new_fused(original: Any) -> Fused:
    return object.__new__(_fused_class(original, original.forward))


def calls_its_own_forward(module: nn.Module) -> bool:
    """A method of another class, as Liger binds one, also displaces a wrapper that saved the module's own."""
    if isinstance(module.forward, MethodType) and module.forward.__func__ is not type(module).forward:
        return False
    return bool(_saved_forwards(module))


def _saved_forwards(module: nn.Module) -> list[tuple[Any, str]]:
    """Where the wrappers of accelerate and diffusers keep the `forward` that they call."""
    holders = [module, *getattr(getattr(module, "_diffusers_hook", None), "_fn_refs", [])]
    forward = MethodType(type(module).forward, module)
    return [
        (holder, name)
        for holder in holders
        for name, value in vars(holder).items()
        if isinstance(value, MethodType) and value == forward
    ]


def fuse(module: Any, match: Match) -> None:
    saved_forwards = _saved_forwards(module)
    original = module.__class__
    module.__class__, module.fused_match = _fused_class(original, original.forward), match
    for holder, name in saved_forwards:
        setattr(holder, name, MethodType(type(module).forward, module))
