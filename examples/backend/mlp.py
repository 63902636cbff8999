"""Guesses at a gated MLP, alone or with the norm before it and the residual adds around it."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from . import nodes
from .match import Match
from .nodes import Unsure, example, name
from .norms import Norm, ops
from .residual import summands

HIDDEN = 12  # the hidden size in a check, where the real one would only cost time


class Projection(NamedTuple):
    x: Node
    weight: Node


def gated_mlp(down: Node, norms: list[Norm]) -> Iterator[Match]:
    """The largest come first."""
    last = _projection(down)
    first = _projections_before(last.x) if last else []
    if not last or not first or len({nodes.source(projection.x) for projection in first}) > 1:
        return
    x, weights = nodes.source(first[0].x), [projection.weight for projection in first]
    out_width, hidden = map(nodes.static, example(last.weight).shape)
    sizes = {hidden: HIDDEN, 2 * hidden: 2 * HIDDEN} if len(weights) == 1 else {hidden: HIDDEN}
    sizes |= {size: size for size in (out_width, nodes.static(example(x).shape[-1]))}

    def options(step: int, activation: str, *weights: Any) -> dict[str, Any]:
        halves = weights[0].chunk(2) if len(weights) == 2 else weights
        gate, up = (halves[0], halves[1])[::step]
        return dict(gate_weight=gate, up_weight=up, down_weight=weights[-1], activation=activation)

    def alone(form: tuple[int, str], x: Any, *weights: Any) -> Any:
        return ops.gated_mlp(x.to(example(down).dtype), **options(*form, *weights))

    def block(form: tuple[int, str], norm: Norm, x: Any, residual: Any, weight: Any, *weights: Any) -> Any:
        settings = dict(eps=norm.eps, weight_offset=norm.weight_offset)
        return ops.rms_norm_mlp(x, residual, weight, **options(*form, *weights), **settings)

    for form in itertools.product((1, -1), ("silu", "gelu_tanh")):
        match = Match("gated MLP", [x, *weights, last.weight], [down], functools.partial(alone, form), sizes)
        try:
            match.check_values()  # in a block, the residual could drown a difference
        except (Unsure, RuntimeError):
            continue
        total, stream = nodes.next_step(down, "add")
        for norm in norms:
            if (
                total
                and norm.x is stream
                and nodes.source(norm.out) is x
                and _suits_a_block(norm, down, total)
            ):
                call = functools.partial(block, form, norm)
                for pair in [*summands(stream), (stream, None)]:
                    yield Match("MLP block", [*pair, norm.weight, *match.inputs[1:]], [total], call, sizes)
        yield match
        return


def _suits_a_block(norm: Norm, down: Node, total: Node) -> bool:
    """The op multiplies in the dtype of the stream, and returns that."""
    return norm.is_plain_rms and len({example(node).dtype for node in (norm.x, down, total)}) == 1


def _projection(node: Node) -> Projection | None:
    if name(node) != "linear":
        return None
    given = nodes.arguments(node, "input", "weight", "bias")
    is_plain = given.get("bias") is None and example(given["weight"]).ndim == 2
    return Projection(given["input"], given["weight"]) if is_plain else None


def _projections_before(product: Node) -> list[Projection]:
    """The one or two that it is computed from, or none if there is anything else."""
    found: dict[Node, Projection] = {}
    pending, seen = [product], set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if (projection := _projection(node)) and len(found) < 2:
            found[node] = projection
        elif name(node) in nodes.SMOOTH - nodes.NORMS - {"linear"}:
            pending += node.all_input_nodes
        elif nodes.is_tensor(node) and example(node).ndim:
            return []
    return [found[node] for node in sorted(found)]
