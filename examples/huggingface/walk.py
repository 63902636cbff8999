"""Walks a model, swaps each norm that the ops compute, and reports on the others."""

import functools
import inspect
import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.utils import parametrize

from .. import modules
from .formula import Match
from .probe import recognize
from .stand_in import Blueprint, Mismatch
from .swap import Fused, calls_its_own_forward, install


@dataclass
class Report:
    """By each module's name: the formula of those swapped, and the reason for those left."""

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return "\n".join([*_summary("swapped", self.swapped), *_summary("left", self.left)])


def _summary(verb: str, notes: dict[str, str]) -> list[str]:
    groups = defaultdict(list)
    for name, note in notes.items():
        groups[note].append(name)
    return [f"{verb} {len(names)}, such as {names[0]!r}: {note}" for note, names in groups.items()]


def swap_norms(model: nn.Module) -> int:
    """Swap the norms in place and count them. Those that are left are logged, with the reason."""
    report = swap_and_report(model)
    for line in _summary("left", report.left):
        logging.getLogger(__name__).warning("swap_norms %s", line)
    return len(report.swapped)


def swap_and_report(model: nn.Module) -> Report:
    """Swap in place every module whose result the ops compute. The parameters stay the same objects."""
    return swap_recognized(model, recognize)


def swap_recognized(model: nn.Module, recognize: Callable[[Blueprint, torch.device | None], Match]) -> Report:
    report, gpu = Report(), _gpu_for(model)

    @functools.cache
    def verdict(blueprint: Blueprint) -> Match | str:
        try:
            return recognize(blueprint, gpu)
        except Mismatch as mismatch:
            return str(mismatch)

    for name, module in model.named_modules():
        if isinstance(module, Fused) and gpu:
            module.probe_on(gpu)
        if isinstance(module, Fused) or type(module).__module__ == modules.__name__:
            continue  # these run on the ops already
        outcome = _obstacle(module) or verdict(Blueprint.of(module, type(module)))
        if isinstance(outcome, Match):
            install(module, outcome)
            report.swapped[name] = str(outcome.formula)
        elif _is_called_a_norm(module):
            report.left[name] = outcome
    return report


def _gpu_for(model: nn.Module) -> torch.device | None:
    """Autocast has other rules on a GPU, so the probes also run on the one that the model is or may be on.

    They never start CUDA, nor ask whether there is a GPU: after either, a forked process cannot use it.
    """
    if not torch.cuda.is_initialized():
        return None
    return next((weight.device for weight in model.parameters() if weight.is_cuda), torch.device("cuda"))


def _obstacle(module: nn.Module) -> str | None:
    if parametrize.is_parametrized(module):
        return "it is parametrized"
    if list(module.children()):
        return "it holds other modules"
    if any(map(nn.parameter.is_lazy, module.parameters())):
        return "its parameters have no shape yet"
    return why_not_its_own_code(module)


def why_not_its_own_code(module: nn.Module) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "it is scripted"
    if "forward" in vars(module) and not calls_its_own_forward(module):
        replacement = inspect.unwrap(module.forward)
        named = replacement if hasattr(replacement, "__qualname__") else type(replacement)
        return f"its forward has been replaced by {named.__module__}.{named.__qualname__}"
    return None


def _is_called_a_norm(module: nn.Module) -> bool:
    """Names decide only what is worth reporting. A mere container is not, since its parts are."""
    is_container = list(module.children()) and not list(module.parameters(recurse=False))
    has_the_name = any("norm" in kind.__name__.lower() for kind in type(module).__mro__)
    return has_the_name and (not is_container or parametrize.is_parametrized(module))
