"""Guesses at the norms that follow a residual add, and at those with a modulation or a gate."""

import functools
from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from . import nodes
from .match import Match
from .nodes import example, name, same_shape, source
from .norms import Norm, ops


def summands(stream: Node) -> Iterator[tuple[Node, Node]]:
    """Each way to read it as a branch plus a residual. The ops give the sum the residual's dtype."""
    pairs = [(source(a), source(b)) for a, b in nodes.operands(nodes.before_conversions(stream), "add")]
    for branch, residual in sorted(pairs, key=lambda pair: not _is_later(*pair)):
        is_whole = same_shape(branch, stream) and same_shape(residual, stream)
        if is_whole and example(residual).dtype == example(stream).dtype:
            yield branch, residual


def _is_later(a: Any, b: Any) -> bool:
    return isinstance(a, Node) and isinstance(b, Node) and a > b


def add_and_norm(norm: Norm) -> Iterator[Match]:
    def call(branch: Any, residual: Any, weight: Any, bias: Any) -> Any:
        op = ops.dropout_add_layer_norm if norm.center else ops.dropout_add_rms_norm
        options = dict(prenorm=True, weight_offset=norm.weight_offset, out_dtype=example(norm.out).dtype)
        return op(branch, residual, weight, bias, 0.0, norm.eps, **options)

    for pair in summands(norm.x):
        yield Match("add and norm", [*pair, norm.weight, norm.bias], [norm.out, norm.x], call, norm.sizes)


def sandwich(second: Norm, norms: list[Norm]) -> Iterator[Match]:
    def call(first: Norm, x: Any, residual: Any, weight0: Any, weight1: Any) -> Any:
        x = nodes.at_least(x, first.x, second.out)
        return ops.sandwich_rms_norm(
            x, residual, weight0, weight1, second.eps, weight_offset=second.weight_offset
        )

    for branch, residual in summands(second.x):
        for first in norms:
            if (
                source(first.out) is branch
                and first.is_plain_rms
                and second.is_plain_rms
                and first.eps == second.eps
            ):
                inputs = [first.x, residual, first.weight, second.weight]
                yield Match(
                    "sandwich norm",
                    inputs,
                    [second.out, second.x],
                    functools.partial(call, first),
                    second.sizes,
                )


def adaptive(norm: Norm) -> Iterator[Match]:
    product, factor = nodes.next_step(norm.out, "mul")
    scale, offset = nodes.plus_constant(factor)
    if product is None or offset != 1:
        return
    total, shift = nodes.next_step(product, "add")
    if total is None or not nodes.is_tensor(shift):
        total, shift = product, None
    out = nodes.after_conversions(total)
    kind, rest = "layer" if norm.center else "rms", [scale, shift, norm.weight, norm.bias]

    def call(op: str, *inputs: Any) -> Any:
        return getattr(ops, op)(*inputs, norm.eps, out_dtype=example(out).dtype)

    with_add = functools.partial(call, f"add_modulated_{kind}_norm")
    for branch, residual in summands(norm.x):
        gated = [(source(x), source(gate)) for x, gate in nodes.operands(branch, "mul")]
        for x, gate in [
            *(pair for pair in gated if same_shape(pair[0], out) and nodes.is_tensor(pair[1])),
            (branch, None),
        ]:
            yield Match(
                "add and adaptive norm", [x, residual, gate, *rest], [out, norm.x], with_add, norm.sizes
            )
    yield Match(
        "adaptive norm", [norm.x, *rest], [out], functools.partial(call, f"modulated_{kind}_norm"), norm.sizes
    )


def gated(norm: Norm) -> Iterator[Match]:
    def match(x: Node, activation: Node, out: Node, norm_before_gate: bool) -> Match:
        call = functools.partial(
            ops.gated_rms_norm,
            eps=norm.eps,
            norm_before_gate=norm_before_gate,
            activation=name(activation),
            weight_offset=norm.weight_offset,
            out_dtype=example(out).dtype,
        )
        return Match(
            "gated norm", [x, source(activation.all_input_nodes[0]), norm.weight], [out], call, norm.sizes
        )

    if not norm.is_plain_rms:
        return
    product, factor = nodes.next_step(norm.out, "mul")
    if product and name(factor) in ("silu", "sigmoid"):
        yield match(norm.x, factor, nodes.after_conversions(product), norm_before_gate=True)
    for x, factor in nodes.operands(norm.x, "mul"):
        if name(source(factor)) in ("silu", "sigmoid") and nodes.is_tensor(x):
            yield match(source(x), source(factor), norm.out, norm_before_gate=False)
