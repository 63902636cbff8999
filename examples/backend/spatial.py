"""Guesses at a group norm with the SiLU after it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from . import nodes
from .match import Match
from .nodes import example, name, source
from .norms import ops


def group_norm_and_silu(norm: Node) -> Iterator[Match]:
    if name(norm) != "group_norm":
        return
    given = nodes.arguments(norm, "input", "num_groups", "weight", "bias", "eps")
    x, last, modulators = source(given["input"]), norm, []
    product, factor = nodes.next_step(norm, "mul")
    if product and nodes.is_tensor(factor):
        total, shift = nodes.next_step(product, "add")
        if total and nodes.is_tensor(shift):
            last, modulators = total, [nodes.plus_constant(factor)[0], shift]
    silu = nodes.only_user(nodes.after_conversions(last))
    if silu is None or name(silu) != "silu":
        return
    out, channels = nodes.after_conversions(silu), nodes.static(example(x).shape[1])
    groups, eps = nodes.constant(given["num_groups"]), nodes.constant(given.get("eps", 1e-5))
    # Inductor runs convolutions channels-last, so any other format would cost two transposing copies.
    feeds_a_convolution = example(x).ndim == 4 and name(nodes.only_user(out)) == "conv2d"

    def call(rows: Any, weight: Any, bias: Any, *modulators: Any) -> Any:
        rows = nodes.at_least(rows, x, out)
        if feeds_a_convolution:
            rows = rows.contiguous(memory_format=torch.channels_last)
        options = {key: value.flatten(1) for key, value in zip(("scale", "shift"), modulators, strict=False)}
        return ops.group_norm(rows, groups, weight, bias, eps, silu=True, **options)

    inputs = [x, source(given.get("weight")), source(given.get("bias")), *modulators]
    yield Match("group norm and SiLU", inputs, [out], call, {channels: channels})
