"""A subgraph with the call that may replace it, and the checks that it can."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from . import nodes
from .nodes import Unsure, example, name

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
TOLERANCE = 1e-5  # in float32; the exact GELU is 20 times as far from its tanh approximation


@dataclass
class Match:
    kind: str
    inputs: Sequence[Node | None]
    outputs: Sequence[Node]
    call: Callable[..., Any]  # from the inputs to the outputs, on tensors or on the proxies of torch.fx
    sizes: dict[Any, int]  # the check's size for each one that matters; it shrinks all others
    scales: Sequence[float] = (1.0, 1 / 8)  # of the check's random values
    dtypes: Sequence[torch.dtype] = DTYPES
    sources: int = 1  # how many of the first inputs flow through the subgraph, as opposed to its parameters

    def results(self, *inputs: Any) -> Sequence[Any]:
        found = self.call(*inputs)
        return [found] if len(self.outputs) == 1 else [found[place] for place in range(len(self.outputs))]

    @functools.cached_property
    def subgraph(self) -> list[Node]:
        """The nodes between the inputs and the outputs, in order."""
        found, pending = set(), list(self.outputs)
        while pending:
            node = pending.pop()
            if node in found or node in self.inputs or not _holds_tensors(node):
                continue
            if name(node) not in nodes.SMOOTH or (name(node) == "dropout" and not nodes.only_converts(node)):
                raise Unsure(f"it also depends on `{node}`")
            found.add(node)
            pending += node.all_input_nodes
            if name(node) == "empty_like":
                pending += [user for user in node.users if name(user) == "setitem" and user.args[0] is node]
        return sorted(found)

    def output_in(self, node: Node) -> Node | None:
        """The output whose values this node has, though perhaps in another dtype."""
        return next((output for output in self.outputs if nodes.source(output) is nodes.source(node)), None)

    def check(self) -> None:
        """Raises `Unsure` unless the call can take the subgraph's place."""
        self._check_tensors()
        self._check_users()
        self._check_what_runs_between()
        self.check_values()

    def guard(self) -> None:
        """The call has the symbolic settings built in, so the graph must recompile if one changes."""
        for node in self.subgraph:
            for value in map(example, node.all_input_nodes):
                if isinstance(value, torch.SymFloat):
                    float(value)

    def _tensors(self) -> list[Any]:
        return [tensor for node in (*self.inputs, *self.subgraph) for tensor in _tensors_of(node)]

    def _check_tensors(self) -> None:
        tensors = self._tensors()
        if any(type(tensor) is not FakeTensor or tensor.layout != torch.strided for tensor in tensors):
            raise Unsure("it has a tensor subclass or a sparse tensor")
        if len({tensor.device for tensor in tensors}) > 1 or any(t.dtype not in self.dtypes for t in tensors):
            raise Unsure("it has another device or dtype than the ops take")

    def _check_users(self) -> None:
        flow, inside, last = set(self.inputs[: self.sources]), set(self.subgraph), self.subgraph[-1]
        for node in self.subgraph:
            if flow.intersection(node.all_input_nodes):
                flow.add(node)
            if node in flow and nodes.source(node) not in self.inputs:
                for user in node.users.keys() - inside:
                    if not self.output_in(node) or user < last:
                        raise Unsure(f"`{user}` also uses its inner value `{node}`")

    def _check_what_runs_between(self) -> None:
        """The call runs where the last node did, so nothing before it may change an input or a mode."""
        storages = {tensor.untyped_storage() for tensor in self._tensors()}
        node, inside = self.subgraph[0], set(self.subgraph)
        while (node := node.next) < self.subgraph[-1]:
            if node in inside or node.op in ("placeholder", "get_attr") or node.target is _LOGS_USAGE:
                continue
            given = [tensor for given in node.all_input_nodes for tensor in _tensors_of(given)]
            if any(type(t) is FakeTensor and t._version and t.untyped_storage() in storages for t in given):
                raise Unsure(f"`{node}` may write to one of its tensors")
            changes_state = example(node) is None and name(node) != "setitem"
            if changes_state or isinstance(node.target, torch._ops.HigherOrderOperator):
                raise Unsure(f"`{node}` runs in the middle of it")

    def check_values(self) -> None:
        """Runs both in float32 on the CPU. With few rows, that takes neither memory nor a kernel's build."""
        shrink, generator = _Shrinker(self.sizes), torch.Generator().manual_seed(0)
        shapes = {node: shrink(example(node).shape) for node in self.inputs if node is not None}

        def random(shape: list[int]) -> Tensor:
            """A mean tells a layer norm from an RMS norm."""
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") + 0.25

        with torch.no_grad(), torch.autocast("cpu", enabled=False), _InFloat32():
            for scale in self.scales:
                given: dict[Any, Any] = {node: random(shape) * scale for node, shape in shapes.items()}
                got = self.results(*map(given.get, self.inputs))
                want = self._replay({node: tensor.clone() for node, tensor in given.items()}, shrink)
                if not all(map(_agree, got, want)):
                    raise Unsure("it computes another formula")

    def _replay(self, given: dict[Node, Any], shrink: "_Shrinker") -> list[Tensor]:
        values, before = dict(given), {node: tensor.clone() for node, tensor in given.items()}
        for node in self.subgraph:
            values[node] = _run(node, values)
            for real, small in zip(_tensors_of(node), tree_leaves(values[node]), strict=False):
                if not shrink.explains(real.shape, small.shape):
                    raise Unsure(f"`{node}` does not treat all rows alike")
        if not all(torch.equal(given[node], before[node]) for node in given):
            raise Unsure("it writes to its input")
        return [values[node] for node in self.outputs]


_LOGS_USAGE = torch._C._log_api_usage_once  # from the constructor of a module that `forward` builds


class _InFloat32(TorchFunctionMode):
    """Takes the roundings out of a call, as Inductor does within a kernel."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.dtype, _unrounded, (args, kwargs or {}))
        return function(*args, **kwargs)


def _unrounded(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in DTYPES else dtype


class _Shrinker:
    """Equal sizes stay equal, and different ones stay different."""

    def __init__(self, sizes: dict[Any, int]) -> None:
        self.small = {str(size): small for size, small in (sizes | {1: 1}).items()}
        self.unused: Iterator[int] = (size for size in itertools.count(2) if size not in sizes.values())

    def __call__(self, shape: Sequence[Any]) -> list[int]:
        for size in map(str, shape):
            if size not in self.small:
                self.small[size] = next(self.unused)
        return [self.small[str(size)] for size in shape]

    def explains(self, real: Sequence[Any], small: Sequence[int]) -> bool:
        sizes = zip(map(str, real), small, strict=True)
        return all(size == str(found) or self.small.get(size) == found for size, found in sizes)


def _run(node: Node, values: dict[Node, Any]) -> Any:
    if nodes.only_converts(node):
        return values[node.all_input_nodes[0]]
    if name(node) == "empty_like":
        return torch.full_like(values[node.all_input_nodes[0]], math.nan)
    if name(node) in ("view", "reshape"):  # their arguments have the real number of rows
        given = node.all_input_nodes[0]
        before, after = nodes.sizes(given), nodes.sizes(node)
        kept = 0
        while kept < min(len(before), len(after)) and before[kept] == after[kept]:
            kept += 1
        return values[given].reshape(
            *values[given].shape[:kept], *map(nodes.hint, example(node).shape[kept:])
        )
    args, kwargs = map_arg(
        (node.args, node.kwargs), lambda n: values[n] if n in values else nodes.constant(n)
    )
    function: Any = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
    return function(*args, **kwargs)


def _tensors_of(node: Node | None) -> list[Any]:
    return [value for value in tree_leaves(example(node)) if isinstance(value, Tensor)]


def _holds_tensors(node: Node) -> bool:
    return name(node) == "setitem" or bool(_tensors_of(node))


def _agree(got: Tensor, want: Tensor) -> bool:
    return got.shape == want.shape and bool((got - want).double().norm() <= TOLERANCE * want.double().norm())
