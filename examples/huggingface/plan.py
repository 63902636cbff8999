"""Rewrites a module's own `forward`, for the fusions that span several of its calls.

Only the calls change: `rotate(q, k, cos, sin)` becomes `sites.rotate(0, rotate, q, k, cos, sin)`.
"""

import ast
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from . import flow
from .activation import Activation
from .block import Block, find_block
from .purity import has_a_hub_kernel
from .rotary import Rotation, Signature, recognize_rotation
from .sites import Deferred, Sites
from .source import Source
from .stand_in import Mismatch
from .swap import entry_of

SITES = "_torchnorm_sites"
SOUNDS_ROTARY = re.compile("rotary|rope", re.IGNORECASE)  # decides only what is worth reporting


class Children(NamedTuple):
    """The names under which a `forward` finds the modules that may take part."""

    rms_norms: frozenset[str]
    spatial_norms: frozenset[str]
    silus: tuple[tuple[str, Activation], ...]
    projections: frozenset[str]
    mlps: frozenset[str]


@dataclass
class Plan:
    kind: type
    children: Children
    forward: Callable[..., Any] | None = None  # None if there is nothing to fuse
    rotates: bool = False
    fused_with: dict[str, str] = field(default_factory=dict)  # for each child that takes part
    left: str | None = None

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.forward is None or has_a_hub_kernel(module):
            return NotImplemented
        return self.forward(module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A loaded model gets a new plan, for the code that its library has by then."""
        return plan_for, (self.kind, self.children)

    def __deepcopy__(self, memo: Any) -> "Plan":
        return self


def plan_for(kind: type, children: Children) -> Plan:
    plan, forward = Plan(kind, children), getattr(kind, entry_of(kind))
    if forward is nn.Sequential.forward:
        plan.forward = _sequential(Sites((), tuple(silu for _, silu in children.silus)))
        return plan
    try:
        _rewrite(plan, Source(forward))
    except Mismatch as mismatch:
        names = getattr(getattr(inspect.unwrap(forward), "__code__", None), "co_names", ())
        is_expected = children.spatial_norms or any(map(SOUNDS_ROTARY.search, names))
        return Plan(kind, children, left=str(mismatch) if is_expected else None)
    return plan


def _sequential(sites: Sites) -> Callable[..., Any]:
    def forward(modules: nn.Sequential, input: Any) -> Any:
        for module in modules:
            input = sites.silu(module, input) if isinstance(input, Deferred) else sites.defer(module, input)
        return input.result() if isinstance(input, Deferred) else input

    return forward


def _rewrite(plan: Plan, source: Source) -> None:
    children, calls = plan.children, list(flow.calls_in(source.tree))
    rotations = dict(_rotations(plan, source, calls))
    silus = [call for call in calls if _is_silu(call, source, children)]
    harmless = children.rms_norms | children.spatial_norms | children.projections
    before_rotations = list(flow.norms_read_by(source.tree, list(rotations), children.rms_norms, harmless))
    before_silus = list(flow.norms_read_by(source.tree, silus, children.spatial_norms, harmless))
    block = find_block(source.tree, children.rms_norms, children.mlps)
    if not rotations and not before_silus and not block:
        return
    if block:
        _put_in_front(block, source.tree)
        plan.fused_with |= {block.norm.attr: "MLP after it", block.mlp.attr: "residual adds around it"}
    for pairs, step in ((before_rotations, "rotation after it"), (before_silus, "SiLU after it")):
        for norm, _ in pairs:
            plan.fused_with[norm.func.attr] = step
            _redirect(norm, "defer")
    for silu in {reader for _, reader in before_silus}:
        _redirect(silu, "silu")
    for site, call in enumerate(rotations):
        _redirect(call, "rotate", ast.Constant(site))
    sites = Sites(tuple(rotations.values()), tuple(silu for _, silu in children.silus))
    plan.forward, plan.rotates = source.rebuilt(SITES, sites), bool(rotations)


def _redirect(call: ast.Call, step: str, *first: ast.expr) -> None:
    call.args[:0] = [*first, call.func]
    call.func = ast.Attribute(ast.Name(SITES, ast.Load()), step, ast.Load())


def _put_in_front(block: Block, function: Any) -> None:
    """The model's own statements stay, for the calls that the op does not serve."""
    arguments = ", ".join(map(ast.unparse, [block.norm, block.mlp, *block.summands]))
    out = f"{SITES}_out"
    text = f"if ({out} := {SITES}.block({arguments})) is not NotImplemented: {block.result} = {out}"
    choice: Any = ast.parse(text).body[0]
    for node in ast.walk(choice):
        ast.copy_location(node, function.body[block.statements.start])
    choice.orelse = function.body[block.statements]
    function.body[block.statements] = [choice]


def _callee(node: ast.expr, source: Source) -> Any:
    """What a global name, a function of a global module or an inner function stands for."""
    if isinstance(node, ast.Attribute):
        owner = _callee(node.value, source)
        return vars(owner).get(node.attr) if inspect.ismodule(owner) else None
    if not isinstance(node, ast.Name):
        return None
    if node.id in source.code.co_varnames:
        return source.inner_function(node.id)
    return source.function.__globals__.get(node.id)


def _is_silu(call: ast.Call, source: Source, children: Children) -> bool:
    is_a_child = isinstance(call.func, ast.Attribute) and call.func.attr in dict(children.silus)
    is_plain = len(call.args) == 1 and not call.keywords and not isinstance(call.args[0], ast.Starred)
    return is_plain and (is_a_child or _callee(call.func, source) is F.silu)


def _rotations(plan: Plan, source: Source, calls: list[ast.Call]) -> Iterator[tuple[ast.Call, Rotation]]:
    for call in calls:
        function, name = _callee(call.func, source), ast.unparse(call.func)
        if function is None or inspect.isbuiltin(function) or inspect.isclass(function):
            continue
        try:
            yield call, recognize_rotation(function, _signatures(call))
        except Mismatch as mismatch:
            if SOUNDS_ROTARY.search(name):
                plan.left = f"of its `{name}`, {mismatch}"


def _signatures(call: ast.Call) -> list[Signature]:
    """The ways to read the call as tensors to rotate, then tables, then options that never change."""
    args = list(call.args)
    literals: list[Any] = []
    while args and isinstance(last := args[-1], ast.Constant):
        literals.insert(0, last.value)
        args.pop()
    try:
        keywords = tuple((keyword.arg or "", ast.literal_eval(keyword.value)) for keyword in call.keywords)
    except ValueError:
        raise Mismatch("it gets an option that may change between calls") from None
    count = len(args) + sum(isinstance(argument, ast.Starred) for argument in args)  # as in `*tables`
    readings = [(count - 2, False), (count - 1, True)]
    return [Signature(*reading, tuple(literals), keywords) for reading in readings if reading[0] in (1, 2)]
