"""Recognizes an activation module, and says when a fusion may do a module's work without calling it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .probe import TOLERANCE, check_gradients, error
from .settings import Settings, has_settings
from .stand_in import Blueprint, Mismatch, StandIn, isolated
from .watch import SIZE_BLIND

# By the names that the ops have for them.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
UNKNOWN = "it is neither SiLU nor GELU with the tanh approximation"
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_own_hooks, _global_hooks = itemgetter(*HOOKS), attrgetter(*("_global" + hooks for hooks in HOOKS))


def why_called(module: nn.Module) -> str | None:
    """What calling the module does, besides running its class's `forward`."""
    attributes = vars(module)
    if any(_own_hooks(attributes)) or any(_global_hooks(nn.modules.module)):
        return "has a hook"
    if "forward" in attributes:
        return "is offloaded, or has a wrapper around its forward"
    if type(module).__call__ is not nn.Module.__call__ or module._compiled_call_impl is not None:
        return "has a call of its own"
    return None


@dataclass(frozen=True)
class Activation:
    name: str
    kind: type[nn.Module]
    forward: Callable[..., Any]
    settings: Settings

    def stands_for(self, module: Any) -> bool:
        is_as_probed = type(module) is self.kind and self.kind.forward is self.forward
        return is_as_probed and has_settings(module, self.settings) and not why_called(module)


def recognize_activation(module: nn.Module) -> Activation:
    if [*module.parameters(), *module.children()]:
        raise Mismatch("it is not an activation")
    stand_in = StandIn(Blueprint.of(module, type(module)), SIZE_BLIND)

    def run(x: Tensor) -> Tensor:
        try:
            return stand_in(x, None, {}, may_write=True)
        except Mismatch as mismatch:
            raise Mismatch(f"{UNKNOWN}: {mismatch}") from mismatch

    with isolated():
        x = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        for name, function in ACTIVATIONS.items():
            if all(error(function(x * scale), run(x * scale)) <= TOLERANCE for scale in (1e-3, 2, 1e6)):
                check_gradients(partial(function, x), partial(run, x), [x])
                settings = tuple(stand_in.settings_read.items())
                return Activation(name, type(module), type(module).forward, settings)
    raise Mismatch(UNKNOWN)
