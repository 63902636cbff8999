"""Turns a module into a subclass of itself, with the same name, that runs on the ops."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .bytecode import fingerprint
from .formula import Match
from .probe import recognize
from .settings import has_settings
from .spatial import SpatialMatch, recognize_spatial
from .stand_in import Blueprint, Mismatch, Unannounced


def entry_of(kind: type) -> str:
    """An attention processor of diffusers is not a module."""
    return "forward" if issubclass(kind, nn.Module) else "__call__"


class Fused:
    """Only `forward` changes. The object stays, with its hooks, its attributes and all who share it."""

    original_class: Any
    entry: str
    probed_forward: Callable[..., Any]
    # A norm's match, an MLP's or a plan. A module that `type(module)(...)` builds has not been probed.
    fused_match: Any = None

    def fused_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        match = self.current_match()
        out = NotImplemented if match is None else match.run(self, args, kwargs)
        return (
            getattr(self.original_class, self.entry)(self, *args, **kwargs) if out is NotImplemented else out
        )

    def current_match(self) -> Any:
        """None wherever the module's own code has to run."""
        # A compiler does better if it sees that code. In torch 2.11, `is_exporting()` is true for it too.
        if torch.compiler.is_compiling() and not (
            torch.compiler._is_exporting_flag and isinstance(self.fused_match, Match)
        ):
            return None
        # A trace is for TorchScript or the legacy ONNX exporter, where the ops may be unknown.
        if torch.jit.is_tracing():
            return None
        return self.match_if_unchanged()

    def match_if_unchanged(self) -> Any:
        is_as_probed = getattr(self.original_class, self.entry) is type(self).probed_forward
        return self.fused_match if is_as_probed else None

    def probe_on(self: Any, gpu: torch.device) -> None:
        """Adds the GPU's roundings to a norm's match, which all norms of one blueprint share."""
        match = self.fused_match
        if not isinstance(match, Match) or match.has_run_on(gpu) or not has_settings(self, match.settings):
            return
        with contextlib.suppress(Mismatch):
            again = recognize_spatial if isinstance(match, SpatialMatch) else recognize
            found = again(Blueprint.of(self, self.original_class), gpu)
            if replace(found, roundings=match.roundings) == match:
                match.roundings.update(found.roundings)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """`to` and `cuda` come here. A norm may have no parameter that would show where it goes."""
        moved = fn(torch.empty(0, device="cpu"))
        if type(moved) is Tensor and moved.is_cuda:
            self.probe_on(moved.device)
        return super()._apply(fn, *args, **kwargs)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle would find the original class under this one's name."""
        state = self.__getstate__() if isinstance(self, nn.Module) else vars(self)
        return _new_fused, (self.original_class, _fingerprint(type(self).probed_forward)), state


def _forward(self: Fused, /, *args: Any, **kwargs: Any) -> Any:
    return self.fused_forward(args, kwargs)


@functools.cache
def _fused_class(original: type, own_forward: Any) -> type[Fused]:
    """It has the original's names, by which quantizers and converters know what a norm computes."""
    # With the original's source and globals, `torch.jit.script` compiles the module's own code.
    forward = functools.wraps(own_forward)(FunctionType(_forward.__code__.replace(), own_forward.__globals__))
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    entry = entry_of(original)
    members = {"original_class": original, "entry": entry, "probed_forward": own_forward, entry: forward}
    members["__jit_ignored_attributes__"] = [
        "fused_match",
        *getattr(original, "__jit_ignored_attributes__", ()),
    ]
    bases = (Fused, original) if _knows_itself(own_forward) else (Fused, Unannounced, original)
    return type(original.__name__, bases, names | members)


def _knows_itself(wrapper: Any) -> bool:
    """Transformers wraps each new subclass's `forward`, and only the outermost wrapper checkpoints."""
    return any(cell.cell_contents is wrapper for cell in getattr(wrapper, "__closure__", None) or ())


def _fingerprint(function: Any) -> tuple[Any, ...]:
    return fingerprint(inspect.unwrap(function).__code__)


def _new_fused(original: Any, probed: tuple[Any, ...] = ()) -> Any:
    """If the class's code may have changed since it was probed, as by an upgrade, the copy is not fused."""
    forward = getattr(original, entry_of(original))
    return object.__new__(_fused_class(original, forward) if _fingerprint(forward) == probed else original)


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


def install(module: Any, match: Any) -> None:
    saved_forwards = _saved_forwards(module) if isinstance(module, nn.Module) else []
    original = module.__class__
    # A processor may be a frozen dataclass.
    object.__setattr__(module, "__class__", _fused_class(original, getattr(original, entry_of(original))))
    object.__setattr__(module, "fused_match", match)
    for holder, name in saved_forwards:
        setattr(holder, name, MethodType(type(module).forward, module))
