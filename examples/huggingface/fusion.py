"""Walks a model, and fuses all that the ops compute: norms, gated MLPs, and the steps after a norm."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import nn

from .activation import Activation, recognize_activation, why_called
from .formula import Match
from .mlp import GatedMLP, projections_in, recognize_mlp
from .plan import Children, Plan, plan_for
from .probe import recognize
from .spatial import SpatialMatch, recognize_spatial
from .stand_in import Mismatch, OtherDimension
from .swap import Fused, install
from .walk import Report, swap_recognized, why_not_its_own_code


def fuse(model: nn.Module) -> Report:
    """Fuse this model in place, for eager mode. The report says what was taken, and what was left and why."""
    report = swap_recognized(model, _recognize_any_norm)
    plans = functools.cache(plan_for)
    for name, module in model.named_modules():
        if not isinstance(module, Fused) and (projections := projections_in(module)):
            _fuse_mlp(name, module, projections, report)
    for name, module in model.named_modules():
        if list(module.children()) and not isinstance(module, torch.jit.ScriptModule):
            _fuse_calls(name, module, report, plans)
    return report


def _recognize_any_norm(*arguments: Any) -> Match:
    try:
        return recognize(*arguments)
    except Mismatch as mismatch:
        try:
            return recognize_spatial(*arguments)
        except Mismatch:
            if isinstance(mismatch, OtherDimension):
                raise
            raise mismatch from None


def _fuse_mlp(name: str, module: nn.Module, projections: tuple[list[str], int], report: Report) -> None:
    try:
        if reason := why_not_its_own_code(module):
            raise Mismatch(reason)
        install(module, mlp := recognize_mlp(module, *projections))
        report.swapped[name] = str(mlp)
    except Mismatch as mismatch:
        report.left[name] = str(mismatch)


def _fuse_calls(name: str, module: nn.Module, report: Report, plans: Callable[..., Plan]) -> None:
    children = _children(module)
    for owner_name, owner in _owners_of_code(name, module):
        if isinstance(owner, Fused):
            continue
        plan = plans(type(owner), children)
        fused_with = _in_sequence(module, children) if _is_a_sequence(owner) else plan.fused_with
        if plan.left:
            report.left[owner_name] = plan.left
        if not plan.rotates and not fused_with:
            continue
        if isinstance(owner, nn.Module) and (reason := why_not_its_own_code(owner)):
            report.left[owner_name] = reason
            continue
        install(owner, plan)
        if plan.rotates:
            report.swapped[owner_name] = "rotary embedding"
        for child, step in fused_with.items():
            part: Any = module.get_submodule(child)
            obstacle, match = why_called(part), part.fused_match
            note = f"without the {step}, as it {obstacle}" if obstacle else f"with the {step}"
            report.swapped[_join(name, child)] = f"{getattr(match, 'formula', match)}, {note}"


def _join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def _owners_of_code(name: str, module: nn.Module) -> Iterator[tuple[str, Any]]:
    """The module, and each object that it may leave its work to, such as diffusers' attention processors."""
    yield name, module
    for attribute, value in vars(module).items():
        if isinstance(getattr(type(value), "__call__", None), FunctionType) and hasattr(value, "__dict__"):  # noqa: B004
            yield _join(name, attribute), value


def _children(module: nn.Module) -> Children:
    matches = {name: getattr(child, "fused_match", None) for name, child in module._modules.items()}
    spatial = frozenset(name for name, match in matches.items() if isinstance(match, SpatialMatch))
    rms = frozenset(
        name for name, match in matches.items() if type(match) is Match and not match.formula.center
    )
    mlps = frozenset(name for name, match in matches.items() if isinstance(match, GatedMLP))
    silus: dict[str, Activation] = {}
    for name, child in module._modules.items() if spatial else ():
        with contextlib.suppress(Mismatch):
            if child is not None and (activation := recognize_activation(child)).name == "silu":
                silus[name] = activation
    projections = frozenset(name for name, child in module._modules.items() if hasattr(child, "in_features"))
    return Children(rms, spatial, tuple(silus.items()), projections, mlps)


def _is_a_sequence(owner: Any) -> bool:
    return getattr(type(owner), "forward", None) is nn.Sequential.forward


def _in_sequence(module: nn.Module, children: Children) -> dict[str, str]:
    pairs = itertools.pairwise(module._modules)
    return {
        norm: "SiLU after it"
        for norm, after in pairs
        if norm in children.spatial_norms and after in dict(children.silus)
    }
