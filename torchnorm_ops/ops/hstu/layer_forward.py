"""The whole layer's forward: as a formula of other ops, and as their launches in a row."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...meta import mul_dropout as gated_meta
from ...meta.common import Empty, Launch, empty_on
from ...meta.hstu import attention as attention_meta
from ...meta.hstu import layer as meta
from ...meta.hstu.layer_steps import NormAndSkip, NormAndSkipResults, ProductAndSiluResults, Silu, SiluResults
from ..mul_dropout import gated_norm
from . import projection
from .attention import attention
from .layer_output import plus_product
from .layer_steps import norm_and_skip, product_and_silu, product_takes_silu, silu
from .projection import attention_arguments, product_arguments, project
from .uvqk_views import by_head, u_and_vqk


def gate_arguments(a: meta.Forward, attn: Any, u: Tensor, kind: Any = gated_meta.Forward, **more: Any) -> Any:
    """`u` has not been through its silu."""
    return kind(
        attn,
        u,
        a.output_norm_weight,
        a.output_norm_bias,
        seed=a.seed,
        p=a.p,
        eps=a.norm_eps,
        heads=a.num_heads if a.group_norm else None,
        concat_u=a.concat_ux,
        concat_x=a.concat_ux,
        silu_u=True,
        activation="silu",
        **more,
    )


def _norm_arguments(a: meta.Forward) -> NormAndSkip:
    return projection.norm_arguments(a, NormAndSkip, skip_bias=a.output_bias)


def formula(a: meta.Forward) -> meta.Results:
    normed_x, stats, skip = norm_and_skip(_norm_arguments(a))
    uvqk, silu_vqk = projection.project_for_attention(a, normed_x)
    u, vqk = u_and_vqk(a, uvqk)
    vqk = projection.activated(a, vqk, silu_vqk)
    attn = projection.attend(a, vqk)
    y, gate_stats = gated_norm(gate_arguments(a, attn, u))
    return meta.Results(
        out=plus_product(skip, y, a.output_weight),
        normed_x=normed_x,
        stats=stats,
        uvqk=uvqk,
        silu_vqk=vqk if a.silu_qkv else None,
        attn=attn,
        y=y,
        gate_stats=gate_stats,
    )


def _prepare_projection(a: meta.Forward, example: meta.Results) -> Callable[[meta.Forward, Any], object]:
    if not a.silu_qkv:
        return lambda a, results: project(a, results.normed_x, out=results.uvqk)
    if product_takes_silu(product := product_arguments(a, example.normed_x)):
        run_product = product_and_silu.prepared_for(product)
        return lambda a, results: run_product(
            product_arguments(a, results.normed_x), ProductAndSiluResults(results.uvqk, results.silu_vqk)
        )
    run_silu = silu.prepared_for(Silu(u_and_vqk(a, example.uvqk)[1]))

    def run(a: meta.Forward, results: Any) -> None:
        _, vqk = u_and_vqk(a, project(a, results.normed_x, out=results.uvqk))
        run_silu(Silu(vqk), SiluResults(results.silu_vqk))

    return run


def _add_rounded_product(skip: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    return skip.add_(torch.mm(y, weight, out=y.new_empty(skip.shape)))  # `out` keeps autocast away


def _add_float32_product(skip: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    if y.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        return _add_rounded_product(skip, y, weight)  # PyTorch then refuses a float32 result
    return torch.addmm(skip, y, weight, out_dtype=torch.float32, out=skip)


def _adder_of_products(skip: Tensor, y: Tensor) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """What adds y @ weight to a skip in place, for tensors like these."""
    if skip.dtype == y.dtype:
        return Tensor.addmm_
    is_nvidia = skip.is_cuda and torch.version.hip is None
    if skip.dtype == torch.float32 and is_nvidia and torch.cuda.get_device_capability(skip.device) >= (8, 0):
        return _add_float32_product
    return _add_rounded_product


def _with_two_tokens(a: meta.Forward) -> meta.Forward:
    """With fewer, u would pass for contiguous."""
    per_token = {name: getattr(a, name) for name in ("x", *attention_meta.PER_TOKEN_INPUTS)}
    return dataclasses.replace(
        a, **{name: t.new_empty(2, *t.shape[1:]) for name, t in per_token.items() if t is not None}
    )


def prepare(a: meta.Forward) -> Launch:
    """Calling the ops would cost the host a signature and a check of sizes for each."""
    small = _with_two_tokens(a)
    example = meta.allocate(small, empty_on(a.x.device))
    u, vqk = u_and_vqk(a, example.uvqk)
    run_norm = norm_and_skip.prepared_for(_norm_arguments(a))
    run_projection = _prepare_projection(a, example)
    run_attention = attention.prepared_for(attention_arguments(small, vqk))
    run_gate = gated_norm.prepared_for(gate_arguments(a, example.attn, u))
    add_product = _adder_of_products(example.out, example.y)

    def launch(a: meta.Forward, results: meta.Results, empty: Empty) -> None:
        out, normed_x, stats, uvqk, silu_vqk, attn, y, gate_stats = results
        run_norm(_norm_arguments(a), NormAndSkipResults(normed_x, stats, skip=out))
        run_projection(a, results)
        u, vqk = u_and_vqk(a, uvqk)
        attended = vqk if silu_vqk is None else silu_vqk
        run_attention(attention_arguments(a, attended), attention_meta.Results(by_head(a, attn)))
        run_gate(gate_arguments(a, attn, u), gated_meta.Results(y, gate_stats))
        add_product(out, y, a.output_weight)

    return launch
