"""Finds a graph's norms over the last dimension, each with the weight and bias that follow it."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node

import torchnorm_ops  # noqa: F401

from . import nodes
from .match import Match
from .nodes import example, name, source

ops = torch.ops.normops


@dataclass(frozen=True)
class Norm:
    x: Node
    out: Node
    center: bool
    eps: float
    weight: Node | None = None
    bias: Node | None = None
    weight_offset: float = 0.0

    @property
    def width(self) -> int:
        return nodes.static(example(self.x).shape[-1])

    @property
    def sizes(self) -> dict[Any, int]:
        return {self.width: self.width}

    @property
    def is_plain_rms(self) -> bool:
        return not self.center and self.bias is None


def find_norms(graph: Graph) -> list[Norm]:
    found = []
    for node in graph.nodes:
        # A spelling that the guess cannot read is no reason to fail the compilation.
        with contextlib.suppress(Exception):
            if norm := _built_in(node) or _written_out(node):
                _check(norm)
                found.append(_with_parameters(norm))
    return found


def _built_in(node: Node) -> Norm | None:
    if name(node) not in ("layer_norm", "rms_norm"):
        return None
    center = name(node) == "layer_norm"
    given = nodes.arguments(node, "input", "normalized_shape", "weight", *["bias"] * center, "eps")
    eps = nodes.constant(given.get("eps"))
    if eps is None:
        eps = 1e-5 if center else torch.finfo(torch.float32).eps
    weight, offset = nodes.plus_constant(source(given.get("weight")))
    return Norm(source(given["input"]), node, center, eps, weight, source(given.get("bias")), offset)


def _written_out(node: Node) -> Norm | None:
    """A guess from a value times, or over, a statistic of its row."""
    for rows, statistic in nodes.operands(node, "mul") or nodes.operands(node, "div"):
        if nodes.same_shape(rows, node) and _is_one_a_row(statistic) and (eps := _eps(statistic)) is not None:
            rows = source(rows)
            center = name(rows) == "sub" and name(rows.args[-1]) == "mean"
            return Norm(source(rows.args[0]) if center else rows, node, center, eps)
    return None


def _is_one_a_row(node: Any) -> bool:
    return nodes.is_tensor(node) and nodes.sizes(node)[-1:] == ["1"]


def _eps(statistic: Any) -> float | None:
    while name(statistic) in nodes.CASTS | nodes.ARITHMETIC and statistic.all_input_nodes:
        if name(statistic) == "add":
            return nodes.plus_constant(statistic)[1]
        statistic = statistic.all_input_nodes[0]
    return None


def _check(norm: Norm) -> None:
    """Rows near the root of eps show where it is added. In a larger subgraph, such rows may never arise."""

    def call(x: Any, weight: Any, bias: Any) -> Any:
        if norm.center:
            return ops.layer_norm(x, weight, bias, norm.eps, weight_offset=norm.weight_offset)
        return ops.rms_norm(x, weight, norm.eps, weight_offset=norm.weight_offset)

    scales = 1.0, abs(norm.eps) ** 0.5 or 1e-12
    Match("norm", [norm.x, norm.weight, norm.bias], [norm.out], call, norm.sizes, scales).check_values()


def _with_parameters(norm: Norm) -> Norm:
    def is_a_row(node: Any) -> bool:
        return nodes.is_tensor(node) and nodes.sizes(node) == [str(norm.width)]

    product, factor = nodes.next_step(norm.out, "mul")
    if product and is_a_row(factor) and norm.weight is None and norm.bias is None:
        weight, offset = nodes.plus_constant(factor)
        norm = replace(norm, out=product, weight=weight, weight_offset=offset)
    total, bias = nodes.next_step(norm.out, "add")
    if total and is_a_row(bias) and norm.bias is None:
        norm = replace(norm, out=total, bias=bias)
    return replace(norm, out=nodes.after_conversions(norm.out))
