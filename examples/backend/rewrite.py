"""Chooses the matches of a graph, and puts the ops in their place."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from . import mlp, nodes, residual, rotary, spatial
from .gains import why_no_gain
from .match import Match
from .nodes import example, name
from .norms import find_norms

_log = logging.getLogger(__package__)


def rewrite(module: GraphModule, everywhere: bool = False) -> Counter[str]:
    """Works in place, and counts the fusions of each kind. With `everywhere`, none has to promise a gain."""
    graph, fused = module.graph, Counter[str]()
    if any(getattr(node.target, "__name__", "") == "_make_dual" for node in graph.nodes):
        return fused  # the compiled ops have no forward-mode derivative
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint):
        fused += rewrite(getattr(module, node.args[0].target), everywhere)
    _drop_uses_for_dtype(graph)
    matches = _choose(graph, everywhere)
    _replace(graph, matches)
    module.recompile()
    return fused + Counter(match.kind for match in matches)


def _drop_uses_for_dtype(graph: Graph) -> None:
    """`a.type_as(b)` would count as a use of b's values."""
    for node in graph.find_nodes(op="call_method", target="type_as"):
        if example(node).device == example(node.args[0]).device:
            node.target, node.args, node.kwargs = "to", (node.args[0], example(node).dtype), {}


def _guesses(graph: Graph) -> Iterator[Iterator[Match]]:
    """For each place, the alternatives. An earlier place has the first claim to a node."""
    norms = find_norms(graph)
    finders: list[tuple[Callable[[Any], Iterator[Match]], Iterable[Any]]] = [
        (functools.partial(residual.sandwich, norms=norms), norms),
        (functools.partial(mlp.gated_mlp, norms=norms), graph.nodes),
        (functools.partial(rotary.norm_and_rotation, norms=norms), norms),
        (residual.adaptive, norms),
        (residual.gated, norms),
        (residual.add_and_norm, norms),
        (spatial.group_norm_and_silu, graph.nodes),
    ]
    return (find(place) for find, places in finders for place in places)


def _choose(graph: Graph, everywhere: bool) -> list[Match]:
    chosen: list[Match] = []
    claimed: set[Node] = set()
    left = Counter[tuple[str, str]]()
    for alternatives in _guesses(graph):
        refusal = None
        for match in _while_sure(alternatives):
            try:
                if claimed.intersection(match.subgraph):
                    continue
                match.check()
                if not everywhere and (reason := why_no_gain(match)):
                    refusal = match.kind, reason
                    continue
            except Exception as unsure:  # `Unsure`, or a spelling that the check cannot run
                refusal = refusal or (match.kind, str(unsure))
                continue
            match.guard()
            chosen.append(match)
            claimed.update(node for node in match.subgraph if not nodes.only_converts(node))
            break
        else:
            left.update([refusal] if refusal else [])
    for kind, count in Counter(match.kind for match in chosen).items():
        _log.info("fused %d × %s", count, kind)
    for (kind, reason), count in left.items():
        _log.info("left %d × %s, because %s", count, kind, reason)
    return chosen


def _while_sure(matches: Iterator[Match]) -> Iterator[Match]:
    try:
        yield from matches
    except Exception as unsure:  # `Unsure`, or a spelling that a guess cannot read
        _log.debug("gave up a guess, because %s", unsure)


def _replace(graph: Graph, matches: list[Match]) -> None:
    tracer = GraphAppendingTracer(graph)
    successors: dict[Node, Node] = {}
    readers: dict[Node, None] = {}
    for match in matches:
        with graph.inserting_before(match.subgraph[-1].next):
            results = match.results(
                *(node and _safe_to_save(node, Proxy(node, tracer)) for node in match.inputs)
            )
            new_outputs: dict[Any, Any] = {
                old: _safe_to_save(old, new) for old, new in zip(match.outputs, results, strict=True)
            }
            for old in filter(match.output_in, match.subgraph):
                new = new_outputs[match.output_in(old)].to(example(old).dtype)
                # A later `view` may count on the strides. After one of these users, a copy is usually free.
                if all(name(user) in nodes.TAKES_ANY_LAYOUT for user in old.users):
                    readers.update(old.users)
                else:
                    new = _with_strides_of(old, new)
                successors[old] = new.node
    replaced = {node for match in matches for node in match.subgraph}
    for old, new in successors.items():
        old.replace_all_uses_with(new, new.__lt__)
    for reader in readers:
        users = set(reader.users)
        with graph.inserting_before(reader.next):
            reader.replace_all_uses_with(
                _with_strides_of(reader, Proxy(reader, tracer)).node, users.__contains__
            )
    for node in sorted(replaced, reverse=True):
        if not node.users:
            graph.erase_node(node)


def _safe_to_save(node: Node, value: Any) -> Any:
    """An op may save what the subgraph did not, and the graph may write to it. Inductor removes the copy."""
    return value.clone() if example(node)._version else value


def _with_strides_of(node: Node, value: Any) -> Any:
    strides = [nodes.hint(stride) for stride in example(node).stride()]
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    if order == sorted(order):
        return value.contiguous()
    return value.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])
