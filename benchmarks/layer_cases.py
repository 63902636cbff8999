"""Cases for one HSTU layer: width 512, 4 heads of 128, and dropout 0.1."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .case import Case, Workload
from .hstu_cases import HEADS, offsets_of, randn, uniform

WIDTH, SIZE, LONGEST, DROPOUT, EPS = 512, 128, 1024, 0.1, 1e-6
Layer = Callable[..., Tensor]  # takes the ops, x, the offsets and the weights


def one_op(
    ops: Any, x: Tensor, offsets: Tensor, *weights: Tensor, recompute: bool = False, **options: Any
) -> Tensor:
    options |= dict(recompute_normed_x=recompute, recompute_uvqk=recompute, recompute_y=recompute)
    return ops.hstu_layer(x, offsets, LONGEST, *weights, HEADS, SIZE, SIZE, dropout_ratio=DROPOUT, **options)


def two_ops(ops: Any, x: Tensor, offsets: Tensor, *weights: Tensor, recompute: bool = False) -> Tensor:
    u, attn, _, _ = ops.hstu_preprocess_and_attention(
        x,
        *weights[:2],
        EPS,
        HEADS,
        SIZE,
        SIZE,
        *weights[2:4],
        LONGEST,
        offsets,
        SIZE**-0.5,
        causal=True,
        num_targets=None,
        max_attn_len=0,
        contextual_seq_len=0,
        sort_by_length=False,
        recompute_uvqk_in_backward=recompute,
        recompute_normed_x_in_backward=recompute,
    )
    return ops.hstu_compute_output(
        attn,
        u,
        x,
        *weights[4:6],
        EPS,
        weights[6],
        HEADS,
        SIZE,
        DROPOUT,
        training=True,
        concat_ux=True,
        recompute_y_in_backward=recompute,
    )


def inputs_for(tokens: int, group_norm: bool = False) -> list[Tensor]:
    input_norm, output_norm = [[randn(size), randn(size)] for size in (WIDTH, HEADS if group_norm else WIDTH)]
    projection = [randn(WIDTH, 4 * WIDTH) * WIDTH**-0.5, randn(4 * WIDTH)]
    return [
        randn(tokens, WIDTH),
        *input_norm,
        *projection,
        *output_norm,
        randn(3 * WIDTH, WIDTH) * WIDTH**-0.5,
    ]


def layer(function: Layer, **options: bool) -> Workload:
    offsets = offsets_of(uniform(256, LONGEST))
    group_norm = options.get("group_norm", False)
    inputs = inputs_for(int(offsets[-1]), group_norm)
    tolerance = 12 if group_norm else 3  # its parameters' gradients are four sums whose terms nearly cancel
    return Workload(
        lambda ops, x, *weights: function(ops, x, offsets, *weights, **options), inputs, tolerance=tolerance
    )


def last_rows(count: int, **options: bool) -> Workload:
    queries = offsets_of(uniform(256, LONGEST).clamp(max=count))
    return layer(functools.partial(one_op, query_offsets=queries, query_rows=int(queries[-1])), **options)


def under_autocast() -> Workload:
    narrow = layer(one_op)
    epsilons = torch.finfo(torch.bfloat16).eps / 1e-5  # the unit of a float32 workload's tolerance
    call = torch.autocast("cuda", torch.bfloat16)(narrow.call)
    return Workload(call, [tensor.float() for tensor in narrow.inputs], tolerance=3 * epsilons)


def with_new_row_counts() -> Workload:
    """The tokens are four sequences."""
    row_counts = (torch.randperm(1000, generator=torch.Generator().manual_seed(0)) + 1).tolist()
    offsets = {rows: (torch.arange(5) * rows // 4).cuda() for rows in row_counts}
    return Workload(
        lambda ops, x, *weights: one_op(ops, x, offsets[x.shape[0]], *weights),
        inputs_for(1000),
        tolerance=3,
        row_counts=row_counts,
    )


def case(name: str, function: Layer, *peers: str, **options: bool) -> Case:
    return Case(name, functools.partial(layer, function, **options), peers=("normops compiled", *peers))


SUITES = {
    "layer": [
        case("hstu_layer", one_op, "eager", "compiled"),
        case("hstu_layer, all recomputed", one_op, recompute=True),
        case("hstu_layer, group norm", one_op, group_norm=True),
        case("hstu_layer, silu_qkv", one_op, silu_qkv=True),
        Case("hstu_layer, float32 under autocast", under_autocast, peers=("normops compiled",)),
        *[Case(f"hstu_layer, last {n} rows", functools.partial(last_rows, n), ()) for n in (1, 32, 256, 600)],
        Case("hstu_layer, last 32 rows, silu_qkv", functools.partial(last_rows, 32, silu_qkv=True), ()),
        case("two ops", two_ops),
        case("two ops, all recomputed", two_ops, recompute=True),
    ],
    "host": [Case("hstu_layer, 1 to 1000 rows of 512 bf16", with_new_row_counts, (), clock="host", rounds=5)],
}
