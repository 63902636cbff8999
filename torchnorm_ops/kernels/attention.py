"""Jagged HSTU attention.

A program owns BLOCK tokens of one head of one sequence, and streams past them, STEP at a time, the
tokens that the mask connects them to. Each result has one owner, so there are no atomics.

With h = alpha·q·k / 2 and t = tanh(h), silu is h + h·t, and twice its slope is 1 + t + silu·(1 − t).
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import internals
from ..meta.attention import Backward, Forward
from ..meta.common import Results
from . import attention_tiling, device, jagged, launcher
from .attention_mask import all_allowed, allowed, mask_sizes, walk_index, walk_keys, walk_queries
from .attention_plan import (
    FIELDS,
    FIRST_KEY,
    FIRST_QUERY,
    LENGTH,
    MOVED,
    QUERY_START,
    START,
    TARGETS,
    make_plan,
)
from .jagged import head_rows, load_tile, store_tile, zero_tile

_SIZES = ["max_seq_len", "scaling_seqlen", "context", "window", "full"]


@triton.jit
def tanh(h, APPROXIMATE: tl.constexpr):
    if APPROXIMATE:
        t = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [h], tl.float32, True, 1)
    else:
        t = 2 * tl.sigmoid(2 * h) - 1
    return t


@triton.jit
def weigh(
    scores, half_alpha, first_i, first_j, rule,
    TRANSPOSED: tl.constexpr, CAUSAL: tl.constexpr, APPROXIMATE: tl.constexpr,
):  # fmt: skip
    """The attention weights of a tile of scores, and twice their slope less 1."""
    QUERIES: tl.constexpr = scores.shape[1 if TRANSPOSED else 0]
    KEYS: tl.constexpr = scores.shape[0 if TRANSPOSED else 1]
    h = scores * half_alpha
    if not all_allowed(first_i, first_j, rule, QUERIES, KEYS, CAUSAL):
        i = tl.expand_dims(first_i + tl.arange(0, QUERIES), 0 if TRANSPOSED else 1)
        j = tl.expand_dims(first_j + tl.arange(0, KEYS), 1 if TRANSPOSED else 0)
        # There t is exactly -1, which zeroes both the weight and its slope.
        h = tl.where(allowed(i, j, rule, CAUSAL), h, -32.0)
    t = tanh(h, APPROXIMATE)
    weights = h + h * t
    return weights, t + (weights - weights * t)


@triton.jit
def output_scale(max_seq_len, scaling_seqlen):
    return 1.0 / tl.cast(tl.where(scaling_seqlen > 0, scaling_seqlen, max_seq_len), tl.float32)


@triton.jit(do_not_specialize=_SIZES)
def attention_forward(
    q_ptr, k_ptr, v_ptr, out_ptr, plan_ptr,
    q_gap, k_gap, v_gap, out_gap,
    max_seq_len, scaling_seqlen, context, window, full, alpha,
    Q_ROW: tl.constexpr, K_ROW: tl.constexpr, V_ROW: tl.constexpr, OUT_ROW: tl.constexpr,
    CAUSAL: tl.constexpr, HAS_TARGETS: tl.constexpr, HEADS: tl.constexpr, A: tl.constexpr, V: tl.constexpr,
    PRECISION: tl.constexpr, APPROXIMATE: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    entry, head = plan_ptr + (tl.program_id(0) // HEADS).to(tl.int64) * FIELDS, tl.program_id(0) % HEADS
    length, targets = tl.load(entry + LENGTH).to(tl.int32), tl.load(entry + TARGETS).to(tl.int32)
    start, q_start = tl.load(entry + START), tl.load(entry + QUERY_START)
    first = tl.load(entry + FIRST_QUERY).to(tl.int32)
    if length == 0:
        return
    rule = (length, targets if HAS_TARGETS else None, context, window, full)
    half_alpha = tl.cast(alpha, tl.float32) * 0.5
    k_rows = head_rows(k_ptr, start, head, k_gap, K_ROW, A)
    v_rows = head_rows(v_ptr, start, head, v_gap, V_ROW, V)

    moved = None if context is None else tl.load(entry + MOVED).to(tl.int32)
    q = load_tile(head_rows(q_ptr, q_start, head, q_gap, Q_ROW, A), first, length, BLOCK, Q_ROW, A, moved)
    out = zero_tile(BLOCK, V)
    walk = walk_keys(first, moved, rule, BLOCK, STEP, CAUSAL)
    for step in range(tl.where(targets >= 0, walk[0], 0)):
        j = walk_index(step, walk, STEP)
        k, v = load_tile(k_rows, j, length, STEP, K_ROW, A), load_tile(v_rows, j, length, STEP, V_ROW, V)
        scores = tl.dot(q, k.T, input_precision=PRECISION)
        weights, _ = weigh(scores, half_alpha, first, j, rule, False, CAUSAL, APPROXIMATE)
        out = tl.dot(weights.to(v.dtype), v, out, input_precision=PRECISION)
    out_rows = head_rows(out_ptr, q_start, head, out_gap, OUT_ROW, V)
    store_tile(out_rows, first, length, out * output_scale(max_seq_len, scaling_seqlen), OUT_ROW, V, moved)


@triton.jit(do_not_specialize=_SIZES)
def attention_backward(
    q_ptr, k_ptr, v_ptr, dout_ptr, dq_ptr, dk_ptr, dv_ptr, plan_ptr,
    q_gap, k_gap, v_gap, dout_gap, dq_gap, dk_gap, dv_gap,
    max_seq_len, scaling_seqlen, context, window, full, alpha,
    Q_ROW: tl.constexpr, K_ROW: tl.constexpr, V_ROW: tl.constexpr, DOUT_ROW: tl.constexpr,
    DQ_ROW: tl.constexpr, DK_ROW: tl.constexpr, DV_ROW: tl.constexpr,
    CAUSAL: tl.constexpr, HAS_TARGETS: tl.constexpr, HEADS: tl.constexpr, A: tl.constexpr, V: tl.constexpr,
    PRECISION: tl.constexpr, APPROXIMATE: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Serves its tokens as keys, then as queries, for whichever gradients it is given."""
    entry, head = plan_ptr + (tl.program_id(0) // HEADS).to(tl.int64) * FIELDS, tl.program_id(0) % HEADS
    length, targets = tl.load(entry + LENGTH).to(tl.int32), tl.load(entry + TARGETS).to(tl.int32)
    start, first = tl.load(entry + START), tl.load(entry + FIRST_KEY).to(tl.int32)
    first_query = tl.load(entry + FIRST_QUERY).to(tl.int32)
    if length == 0:
        return
    rule = (length, targets if HAS_TARGETS else None, context, window, full)
    half_alpha, scale = tl.cast(alpha, tl.float32) * 0.5, output_scale(max_seq_len, scaling_seqlen)
    q_rows = head_rows(q_ptr, start, head, q_gap, Q_ROW, A)
    k_rows = head_rows(k_ptr, start, head, k_gap, K_ROW, A)
    v_rows = head_rows(v_ptr, start, head, v_gap, V_ROW, V)
    dout_rows = head_rows(dout_ptr, start, head, dout_gap, DOUT_ROW, V)

    if dk_ptr is not None or dv_ptr is not None:
        own_k, own_v = (
            load_tile(k_rows, first, length, BLOCK, K_ROW, A),
            load_tile(v_rows, first, length, BLOCK, V_ROW, V),
        )
        dk, dv = zero_tile(BLOCK, A), zero_tile(BLOCK, V)
        walk = walk_queries(first, rule, BLOCK, STEP, CAUSAL)
        for step in range(tl.where(targets >= 0, walk[0], 0)):
            i = walk_index(step, walk, STEP)
            q, dout = (
                load_tile(q_rows, i, length, STEP, Q_ROW, A),
                load_tile(dout_rows, i, length, STEP, DOUT_ROW, V),
            )
            scores = tl.dot(own_k, q.T, input_precision=PRECISION)
            dweights = tl.dot(own_v, dout.T, input_precision=PRECISION)
            weights, slope = weigh(scores, half_alpha, i, first, rule, True, CAUSAL, APPROXIMATE)
            dv = tl.dot(weights.to(q.dtype), dout, dv, input_precision=PRECISION)
            dk = tl.dot((dweights + dweights * slope).to(q.dtype), q, dk, input_precision=PRECISION)
        if dk_ptr is not None:
            dk_rows = head_rows(dk_ptr, start, head, dk_gap, DK_ROW, A)
            store_tile(dk_rows, first, length, dk * (half_alpha * scale), DK_ROW, A)
        if dv_ptr is not None:
            dv_rows = head_rows(dv_ptr, start, head, dv_gap, DV_ROW, V)
            store_tile(dv_rows, first, length, dv * scale, DV_ROW, V)

    if dq_ptr is not None:
        first = first_query
        moved = None if context is None else tl.load(entry + MOVED).to(tl.int32)
        own_q = load_tile(q_rows, first, length, BLOCK, Q_ROW, A, moved)
        own_dout = load_tile(dout_rows, first, length, BLOCK, DOUT_ROW, V, moved)
        dq = zero_tile(BLOCK, A)
        walk = walk_keys(first, moved, rule, BLOCK, STEP, CAUSAL)
        for step in range(tl.where(targets >= 0, walk[0], 0)):
            j = walk_index(step, walk, STEP)
            k, v = load_tile(k_rows, j, length, STEP, K_ROW, A), load_tile(v_rows, j, length, STEP, V_ROW, V)
            scores = tl.dot(own_q, k.T, input_precision=PRECISION)
            dweights = tl.dot(own_dout, v.T, input_precision=PRECISION)
            _, slope = weigh(scores, half_alpha, first, j, rule, False, CAUSAL, APPROXIMATE)
            dq = tl.dot((dweights + dweights * slope).to(k.dtype), k, dq, input_precision=PRECISION)
        dq_rows = head_rows(dq_ptr, start, head, dq_gap, DQ_ROW, A)
        store_tile(dq_rows, first, length, dq * (half_alpha * scale), DQ_ROW, A, moved)


def _launch(kernel: Any, a: Forward, tensors: Results, plan: Tensor, tiling: attention_tiling.Tiling) -> None:
    laid_out = [(None, None, None) if t is None else jagged.as_heads(t) for t in tensors]
    operands, strides, gaps = zip(*laid_out, strict=True)
    heads, attn_dim, hidden_dim = int(a.q.shape[1]), int(a.q.shape[2]), int(a.v.shape[2])
    gpu = device.describe(a.q.device)
    precision = "tf32" if _uses_tf32(a.q, gpu) else "ieee"
    approximate = gpu.nvidia and a.q.dtype != torch.float32
    launcher.run(launcher.Launch(
        kernel, a.q, (plan.shape[0] * heads, 1), (*operands, plan),
        (*gaps, a.max_seq_len, a.scaling_seqlen, *mask_sizes(a)), (a.alpha,),
        (*strides, a.causal, a.num_targets is not None, heads, attn_dim, hidden_dim, precision, approximate,
         tiling.block, tiling.step),
        tiling.warps, tiling.stages, tiling.registers,
    ))  # fmt: skip


def _uses_tf32(q: Tensor, gpu: device.Device) -> bool:
    return q.dtype == torch.float32 and gpu.nvidia and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _workload(a: Forward) -> tuple[int, int, str, device.Device]:
    # Only a guess at the lengths, so a compiled graph keeps its first tiling and does not recompile.
    batch = max(internals.size_hint(a.seq_offsets.shape[0]) - 1, 1)
    lengths = attention_tiling.length_class(internals.size_hint(a.q.shape[0]) // batch)
    return (
        max(int(a.q.shape[2]), int(a.v.shape[2])),
        a.q.element_size(),
        lengths,
        device.describe(a.q.device),
    )


def forward(a: Forward, results: Results) -> None:
    tiling = attention_tiling.forward(*_workload(a), internals.is_traced(a.q))
    _launch(attention_forward, a, (a.q, a.k, a.v, *results), make_plan(a, tiling), tiling)


def backward(a: Backward, results: Results) -> None:
    tiling, launches = attention_tiling.backward(*_workload(a))
    plan = make_plan(a, tiling)
    for served in launches:
        grads = [grad if name in served else None for name, grad in zip("qkv", results, strict=True)]
        if any(grad is not None for grad in grads):
            _launch(attention_backward, a, (a.q, a.k, a.v, a.dout, *grads), plan, tiling)
