"""Recognizes a gated MLP, and runs it as one op for as long as its children are plain."""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .activation import ACTIVATIONS, Activation, recognize_activation, why_called
from .formula import DTYPES, autocast_dtype, is_dense
from .probe import TOLERANCE, check_gradients, error
from .purity import check_purity
from .settings import Settings, has_settings
from .stand_in import Blueprint, Mismatch, StandIn, isolated
from .watch import SIZE_BLIND

WIDTH = 8  # in a probe, whose hidden size is the real one
BATCHES: tuple[tuple[int, ...], ...] = ((2, 3), (5,), (2, 3, 2), (1, 1))
LINEAR_FORWARD = nn.Linear.forward
PLAIN_WEIGHTS = {nn.Parameter, Tensor}


@dataclass(frozen=True)
class GatedMLP:
    gate: str
    up: str  # the same as `gate` if one projection computes both
    down: str
    up_comes_first: bool  # in such a shared projection
    activation: str
    others: tuple[tuple[str, Activation], ...] = ()  # the children that are activations
    settings: Settings = ()

    @functools.cached_property
    def projections(self) -> list[str]:
        return list(dict.fromkeys([self.gate, self.up, self.down]))

    def options(self, weights: dict[str, Tensor]) -> dict[str, Any]:
        gate, up = weights[self.gate], weights[self.up]
        if self.gate == self.up:
            gate, up = gate.chunk(2)[:: -1 if self.up_comes_first else 1]
        return dict(
            gate_weight=gate, up_weight=up, down_weight=weights[self.down], activation=self.activation
        )

    def compute(self, x: Tensor, weights: dict[str, Tensor]) -> Tensor:
        return torch.ops.normops.gated_mlp(x, **self.options(weights))

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != 1 or (weights := self.weights_for(module, x := args[0])) is None:
            return NotImplemented
        is_frozen = not weights[self.gate].requires_grad and not weights[self.up].requires_grad
        if is_frozen and torch.is_grad_enabled() and (x.requires_grad or weights[self.down].requires_grad):
            x = x.clone()  # the op saves it, and frozen projections do not, so the caller may overwrite it
        return self.compute(x.to(autocast_dtype(x) or x.dtype), weights)

    def weights_for(self, module: nn.Module, x: Any) -> dict[str, Tensor] | None:
        """Looks at the children on every call, since an adapter or a hook may arrive at any time."""
        children: Any = module._modules
        if not is_dense(x) or not 2 <= x.ndim <= 4 or not has_settings(module, self.settings):
            return None
        if any(_why_not_plain(children.get(name)) for name in self.projections):
            return None
        if not all(activation.stands_for(children.get(name)) for name, activation in self.others):
            return None
        weights = {name: children[name].weight for name in self.projections}
        if not PLAIN_WEIGHTS.issuperset(map(type, weights.values())):
            return None
        dtypes = {x.dtype, *[weight.dtype for weight in weights.values()]}
        return weights if dtypes.issubset(DTYPES) and (len(dtypes) == 1 or autocast_dtype(x)) else None

    def __str__(self) -> str:
        return f"gated MLP, {self.activation}"


def _why_not_plain(linear: Any) -> str | None:
    kind = type(linear)
    if kind is not nn.Linear or kind.forward is not LINEAR_FORWARD:
        return f"is a {kind.__module__}.{kind.__qualname__}"
    if linear.bias is not None:
        return "has a bias"
    return why_called(linear)


def projections_in(module: nn.Module) -> tuple[list[str], int] | None:
    """The names of children that look like a gated MLP's, whatever wraps them, and the hidden size."""
    sizes: dict[str, Any] = {
        name: (child.in_features, child.out_features)
        for name, child in module.named_children()
        if hasattr(child, "in_features") and hasattr(child, "out_features")
    }
    for down, (hidden, width) in sizes.items():
        others = [size for name, size in sizes.items() if name != down]
        # Three square ones are an attention's.
        if hidden != width and others in ([(width, hidden)] * 2, [(width, 2 * hidden)]):
            return list(sizes), hidden
    return None


def recognize_mlp(module: nn.Module, names: list[str], hidden: int) -> GatedMLP:
    for name in names:
        if reason := _why_not_plain(linear := getattr(module, name)):
            raise Mismatch(f"its `{name}` {reason}")
        # FSDP's weights are DTensors only between calls.
        if type(linear.weight) not in PLAIN_WEIGHTS and not hasattr(linear.weight, "device_mesh"):
            raise Mismatch(f"its `{name}` has a weight of type {type(linear.weight).__qualname__}")
    others = {}
    for name, child in module.named_children():
        if name not in names:
            if reason := why_called(child):
                raise Mismatch(f"its `{name}` {reason}")
            try:
                others[name] = recognize_activation(child)
            except Mismatch as mismatch:
                raise Mismatch(f"of its `{name}`, {mismatch}") from mismatch
    if list(module.parameters(recurse=False)):
        raise Mismatch("it has parameters of its own")
    check_purity(type(module).forward)
    functions = tuple((name, activation.name) for name, activation in others.items())
    with isolated():
        found = _probe(Blueprint.of(module, type(module)), tuple(names), functions, hidden)
    return replace(found, others=tuple(others.items()))


def _probe(
    blueprint: Blueprint, names: tuple[str, ...], functions: tuple[tuple[str, str], ...], hidden: int
) -> GatedMLP:
    stand_in, generator = StandIn(blueprint, SIZE_BLIND), torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    def run(x: Tensor, weights: dict[str, Tensor]) -> Tensor:
        linears = {name: functools.partial(F.linear, weight=weight) for name, weight in weights.items()}
        return stand_in(x, None, linears | {name: ACTIVATIONS[function] for name, function in functions})

    def check(mlp: GatedMLP) -> None:
        rows = hidden * (2 if mlp.gate == mlp.up else 1)
        weights = {
            name: random(*(WIDTH, hidden) if name == mlp.down else (rows, WIDTH)) / 2 for name in names
        }
        for batch, scale in [*((batch, 1.0) for batch in BATCHES), (BATCHES[0], 1e-3), (BATCHES[0], 1e6)]:
            x = random(*batch, WIDTH) * scale  # large values show a clamp
            if not error(mlp.compute(x, weights), run(x, weights)) <= TOLERANCE:
                raise Mismatch("no op has its formula")
        x = random(2, 3, WIDTH)
        for dtype in DTYPES[1:]:
            found = {run(x.to(dtype), {name: weight.to(dtype) for name, weight in weights.items()}).dtype}
            with torch.autocast("cpu", dtype):
                found.add(run(x, weights).dtype)
            if found != {dtype}:
                raise Mismatch("it does not return the dtype of its matmuls")
        check_gradients(lambda: mlp.compute(x, weights), lambda: run(x, weights), [x, *weights.values()])

    if len(stand_in.arguments) > 1:
        raise Mismatch("it takes a second argument")
    failures = []
    for (*first, down), activation in itertools.product(itertools.permutations(names), ACTIVATIONS):
        for up_comes_first in (False, True)[: 3 - len(first)]:
            mlp = GatedMLP(first[0], first[-1], down, up_comes_first, activation)
            try:
                check(mlp)
            except Mismatch as mismatch:
                failures.append(mismatch)
            else:
                return replace(mlp, settings=tuple(stand_in.settings_read.items()))
    # A wrong reading of the children raises an error or gives other values, so any other cause says more.
    raise min(failures, key=lambda failure: (type(failure) is not Mismatch, "no op" in str(failure)))
