"""Cases for the adaptive, gated, rotary and sandwich norms.

Bytes count the row-sized tensors only. A sample's modulators and the rotary tables are overhead.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .case import Case, Workload
from .row_cases import Family, Randn


def modulated(
    randn: Randn,
    rows: int,
    width: int,
    op: str,
    batch: int = 8,
    per_token: bool = False,
    fp32_modulators: bool = False,
) -> Workload:
    """The modulators are chunks of one projection."""
    adds, x = op.startswith("add_"), randn(batch, rows // batch, width)
    projection = randn(batch, x.shape[1] if per_token else 1, (3 if adds else 2) * width)
    modulators = (projection.float() if fp32_modulators else projection).split(width, -1)
    # With an add, backward reads x, the sum and two gradients, and writes two.
    forward, backward = (4 * x.nbytes, 6 * x.nbytes) if adds else (2 * x.nbytes, 3 * x.nbytes)
    if per_token:  # backward writes a gradient for each, and reads all but the shift
        forward += len(modulators) * modulators[0].nbytes
        backward += (2 * len(modulators) - 1) * modulators[0].nbytes
    streams = (x, randn(x.shape)) if adds else (x,)
    return Workload(
        lambda ops, *inputs: getattr(ops, op)(*inputs), (*streams, *modulators), (forward, backward)
    )


def gated(randn: Randn, rows: int, width: int, groups: int = 1, norm_before_gate: bool = True) -> Workload:
    def call(ops: Any, *inputs: Tensor) -> Tensor:
        return ops.gated_rms_norm(*inputs, group_size=width // groups, norm_before_gate=norm_before_gate)

    x = randn(rows, width)
    return Workload(call, (x, randn(rows, width), randn(width)), (3 * x.nbytes, 5 * x.nbytes))


def sandwich(randn: Randn, rows: int, width: int) -> Workload:
    x = randn(rows, width)
    return Workload(
        lambda ops, *inputs: ops.sandwich_rms_norm(*inputs, weight_offset=1.0),
        (x, randn(rows, width), randn(width), randn(width)),
        (4 * x.nbytes, 6 * x.nbytes),
    )


def packed_heads(randn: Randn, batch: int, length: int, heads: Sequence[int], size: int) -> list[Tensor]:
    """Views of one projection, with so many heads each. The projection ends with values, which go unread."""
    *views, _ = randn(batch, length, sum(heads) + heads[-1], size).split([*heads, heads[-1]], -2)
    return views


def rotary_tables(
    randn: Randn, rows: int, rotated: int, fp32: bool, interleaved: bool, half: bool = False
) -> tuple[Tensor, Tensor]:
    angles = randn(rows, rotated // 2)
    if not half:
        angles = angles.repeat_interleave(2, -1) if interleaved else angles.repeat(1, 2)
    angles = angles.float() if fp32 else angles
    return angles.cos(), angles.sin()


def rope(
    randn: Randn,
    batch: int,
    length: int,
    heads: Sequence[int],
    size: int,
    rotary_size: int | None = None,
    fp32_tables: bool = False,
    interleaved: bool = False,
    across_heads: bool = False,
) -> Workload:
    """One call for each count in `heads`, as on q and k. The batch shares the tables."""
    views = packed_heads(randn, batch, length, heads, size)
    weights = [randn(count * size if across_heads else size) for count in heads]
    cos, sin = rotary_tables(randn, length, rotary_size or size, fp32_tables, interleaved)

    def call(ops: Any, *inputs: Tensor) -> list[Tensor]:
        return [
            ops.rms_norm_rope(x, weight, cos, sin, interleaved=interleaved, across_heads=across_heads)
            for x, weight in zip(inputs[: len(heads)], inputs[len(heads) :], strict=True)
        ]

    nbytes = sum(view.nbytes for view in views)
    return Workload(call, (*views, *weights), (2 * nbytes, 3 * nbytes))


def rope_of_each_head(randn: Randn, rows: int, width: int, **options: bool) -> Workload:
    """A row is a head."""
    return rope(randn, batch=2, length=rows // 16, heads=[8], size=width, **options)


def rope_across_heads(randn: Randn, rows: int, width: int) -> Workload:
    """A row is a token, with heads of 128 where they divide it, and else smaller ones."""
    size = math.gcd(width, 128)
    return rope(randn, batch=8, length=rows // 8, heads=[width // size], size=size, across_heads=True)


def norm_of_each_head(randn: Randn, batch: int, length: int, heads: int, size: int) -> Workload:
    (x,) = packed_heads(randn, batch, length, [heads], size)
    return Workload(
        lambda ops, *inputs: ops.rms_norm(*inputs), (x, randn(size)), (2 * x.nbytes, 3 * x.nbytes)
    )


MODULATED = [
    "modulated_layer_norm",
    "modulated_rms_norm",
    "add_modulated_layer_norm",
    "add_modulated_rms_norm",
]
FAMILIES: dict[str, Family] = {
    **{op: partial(modulated, op=op) for op in MODULATED},
    "add_modulated_layer_norm, per token": partial(modulated, op="add_modulated_layer_norm", per_token=True),
    "gated_rms_norm": gated,
    "gated_rms_norm, gate first": partial(gated, norm_before_gate=False),
    "gated_rms_norm, gate first, 4 groups": partial(gated, groups=4, norm_before_gate=False),
    "rms_norm_rope": rope_of_each_head,
    "rms_norm_rope, interleaved": partial(rope_of_each_head, interleaved=True),
    "rms_norm_rope, across heads": rope_across_heads,
    "sandwich_rms_norm": sandwich,
}


def case(name: str, make: Callable[..., Workload], **arguments: Any) -> Case:
    randn = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    return Case(f"{name} bf16", partial(make, randn, **arguments))


def modulated_case(op: str, batch: int, length: int, width: int, note: str = "", **options: bool) -> Case:
    name = f"{op}{note} {batch}×{length}×{width}"
    return case(name, modulated, rows=batch * length, width=width, op=op, batch=batch, **options)


def rope_case(
    batch: int, length: int, heads: Sequence[int], size: int, note: str = "", **options: Any
) -> Case:
    name = f"rms_norm_rope on q and k{note} {batch}×{length}×({heads[0]}+{heads[1]})×{size}"
    return case(name, rope, batch=batch, length=length, heads=heads, size=size, **options)


SUITES = {
    "transformer": [
        modulated_case("modulated_layer_norm", 8, 4096, 3072),
        modulated_case("add_modulated_layer_norm", 8, 4096, 3072),
        modulated_case("add_modulated_layer_norm", 256, 256, 1152),
        case("gated_rms_norm 1048576×128", gated, rows=1048576, width=128),
        case("gated_rms_norm, gate first 32768×4096", gated, rows=32768, width=4096, norm_before_gate=False),
        rope_case(8, 4096, (32, 8), 128),
        case("sandwich_rms_norm 32768×3840", sandwich, rows=32768, width=3840),
        # The other forms that models use.
        modulated_case("add_modulated_layer_norm", 8, 4096, 3072, ", per token", per_token=True),
        modulated_case("add_modulated_layer_norm", 8, 4096, 3072, ", fp32 modulators", fp32_modulators=True),
        case(
            "gated_rms_norm, gate first, 8 groups 32768×4096",
            gated,
            rows=32768,
            width=4096,
            groups=8,
            norm_before_gate=False,
        ),
        rope_case(8, 4096, (24, 24), 128, ", interleaved, fp32 tables", interleaved=True, fp32_tables=True),
        rope_case(4, 4096, (40, 40), 128, ", across heads", across_heads=True),
        rope_case(8, 4096, (16, 2), 256, ", 64 rotary columns", rotary_size=64),
        case("rms_norm on q 8×4096×32×128", norm_of_each_head, batch=8, length=4096, heads=32, size=128),
    ]
}
