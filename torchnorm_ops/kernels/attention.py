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
from . import jagged, launcher, settings
from .attention_mask import all_allowed, allowed, walk_index, walk_keys, walk_queries
from .jagged import find_tile, head_rows, load_tile, sequence_extent, store_tile, zero_tile

_SIZES = ["queries", "tokens", "batch", "max_seq_len", "scaling_seqlen", "context", "window", "full"]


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
def load_targets(targets_ptr, sequence, batch, length):
    targets = tl.load(targets_ptr + sequence, sequence < batch, other=0)
    return tl.minimum(tl.maximum(targets, 0), length).to(tl.int32)


@triton.jit
def output_scale(max_seq_len, scaling_seqlen):
    return 1.0 / tl.cast(tl.where(scaling_seqlen > 0, scaling_seqlen, max_seq_len), tl.float32)


@triton.jit(do_not_specialize=_SIZES)
def attention_forward(
    q_ptr, k_ptr, v_ptr, out_ptr, offsets_ptr, targets_ptr,
    q_gap, q_head_gap, k_gap, k_head_gap, v_gap, v_head_gap, out_gap, out_head_gap,
    queries, tokens, batch, max_seq_len, scaling_seqlen, context, window, full, alpha,
    CAUSAL: tl.constexpr, CACHED: tl.constexpr, HEADS: tl.constexpr, A: tl.constexpr, V: tl.constexpr,
    PRECISION: tl.constexpr, APPROXIMATE: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    slot, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    if CACHED:
        new = tl.cast(queries // batch, tl.int32)
        sequence = slot // tl.cdiv(new, BLOCK)
        start, length = sequence_extent(offsets_ptr, sequence, batch, tokens)
        first = length - new + slot % tl.cdiv(new, BLOCK) * BLOCK
        q_start = (sequence + 1).to(tl.int64) * new - length  # where index 0 would lie
    else:
        sequence, start, length, first = find_tile(offsets_ptr, slot, batch, tokens, BLOCK)
        q_start = start
        if first < 0:
            return
    if targets_ptr is None:
        rule = (length, None, context, window, full)
    else:
        rule = (length, load_targets(targets_ptr, sequence, batch, length), context, window, full)
    half_alpha = tl.cast(alpha, tl.float32) * 0.5
    k_rows = head_rows(k_ptr, start, head, k_gap, k_head_gap, HEADS, A)
    v_rows = head_rows(v_ptr, start, head, v_gap, v_head_gap, HEADS, V)

    q = load_tile(head_rows(q_ptr, q_start, head, q_gap, q_head_gap, HEADS, A), first, length, BLOCK, A)
    out = zero_tile(BLOCK, V)
    walk = walk_keys(first, rule, BLOCK, STEP, CAUSAL)
    for step in range(tl.where(sequence < batch, walk[0], 0)):
        j = walk_index(step, walk, STEP)
        k, v = load_tile(k_rows, j, length, STEP, A), load_tile(v_rows, j, length, STEP, V)
        scores = tl.dot(q, k.T, input_precision=PRECISION)
        weights, _ = weigh(scores, half_alpha, first, j, rule, False, CAUSAL, APPROXIMATE)
        out = tl.dot(weights.to(v.dtype), v, out, input_precision=PRECISION)
    out_rows = head_rows(out_ptr, q_start, head, out_gap, out_head_gap, HEADS, V)
    store_tile(out_rows, first, length, out * output_scale(max_seq_len, scaling_seqlen), V)


@triton.jit(do_not_specialize=_SIZES)
def attention_backward(
    q_ptr, k_ptr, v_ptr, dout_ptr, dq_ptr, dk_ptr, dv_ptr, offsets_ptr, targets_ptr,
    q_gap, q_head_gap, k_gap, k_head_gap, v_gap, v_head_gap, dout_gap, dout_head_gap,
    dq_gap, dq_head_gap, dk_gap, dk_head_gap, dv_gap, dv_head_gap,
    queries, tokens, batch, max_seq_len, scaling_seqlen, context, window, full, alpha,
    CAUSAL: tl.constexpr, CACHED: tl.constexpr, HEADS: tl.constexpr, A: tl.constexpr, V: tl.constexpr,
    PRECISION: tl.constexpr, APPROXIMATE: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Serves its tokens as keys, then as queries, for whichever gradients it is given."""
    slot, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    sequence, start, length, first = find_tile(offsets_ptr, slot, batch, tokens, BLOCK)
    if first < 0:
        return
    if targets_ptr is None:
        rule = (length, None, context, window, full)
    else:
        rule = (length, load_targets(targets_ptr, sequence, batch, length), context, window, full)
    half_alpha, scale = tl.cast(alpha, tl.float32) * 0.5, output_scale(max_seq_len, scaling_seqlen)
    q_rows = head_rows(q_ptr, start, head, q_gap, q_head_gap, HEADS, A)
    k_rows = head_rows(k_ptr, start, head, k_gap, k_head_gap, HEADS, A)
    v_rows = head_rows(v_ptr, start, head, v_gap, v_head_gap, HEADS, V)
    dout_rows = head_rows(dout_ptr, start, head, dout_gap, dout_head_gap, HEADS, V)

    if dk_ptr is not None or dv_ptr is not None:
        own_k, own_v = load_tile(k_rows, first, length, BLOCK, A), load_tile(v_rows, first, length, BLOCK, V)
        dk, dv = zero_tile(BLOCK, A), zero_tile(BLOCK, V)
        walk = walk_queries(first, rule, BLOCK, STEP, CAUSAL)
        for step in range(tl.where(sequence < batch, walk[0], 0)):
            i = walk_index(step, walk, STEP)
            q, dout = load_tile(q_rows, i, length, STEP, A), load_tile(dout_rows, i, length, STEP, V)
            scores = tl.dot(own_k, q.T, input_precision=PRECISION)
            dweights = tl.dot(own_v, dout.T, input_precision=PRECISION)
            weights, slope = weigh(scores, half_alpha, i, first, rule, True, CAUSAL, APPROXIMATE)
            dv = tl.dot(weights.to(q.dtype), dout, dv, input_precision=PRECISION)
            dk = tl.dot((dweights + dweights * slope).to(q.dtype), q, dk, input_precision=PRECISION)
        if dk_ptr is not None:
            dk_rows = head_rows(dk_ptr, start, head, dk_gap, dk_head_gap, HEADS, A)
            store_tile(dk_rows, first, length, dk * (half_alpha * scale), A)
        if dv_ptr is not None:
            store_tile(head_rows(dv_ptr, start, head, dv_gap, dv_head_gap, HEADS, V), first, length, dv * scale, V)

    if dq_ptr is not None:
        own_q = load_tile(q_rows, first, length, BLOCK, A)
        own_dout = load_tile(dout_rows, first, length, BLOCK, V)
        dq = zero_tile(BLOCK, A)
        walk = walk_keys(first, rule, BLOCK, STEP, CAUSAL)
        for step in range(tl.where(sequence < batch, walk[0], 0)):
            j = walk_index(step, walk, STEP)
            k, v = load_tile(k_rows, j, length, STEP, A), load_tile(v_rows, j, length, STEP, V)
            scores = tl.dot(own_q, k.T, input_precision=PRECISION)
            dweights = tl.dot(own_dout, v.T, input_precision=PRECISION)
            _, slope = weigh(scores, half_alpha, first, j, rule, False, CAUSAL, APPROXIMATE)
            dq = tl.dot((dweights + dweights * slope).to(k.dtype), k, dq, input_precision=PRECISION)
        dq_rows = head_rows(dq_ptr, start, head, dq_gap, dq_head_gap, HEADS, A)
        store_tile(dq_rows, first, length, dq * (half_alpha * scale), A)


def _launch(kernel: Any, a: Forward, tensors: Results, tiling: settings.AttentionTiling) -> None:
    operands: list[Tensor | None] = []
    gaps: list[int | None] = []
    for tensor in tensors:
        operand, *its_gaps = (None, None, None) if tensor is None else jagged.as_heads(tensor)
        operands.append(operand)  # type: ignore[arg-type]
        gaps += its_gaps  # type: ignore[arg-type]
    indices = [None if t is None else t.contiguous() for t in (a.seq_offsets, a.num_targets)]
    if internals.is_traced(a.q):
        # Stores depend on what a helper reads from the offsets, so Inductor takes them to be written.
        indices[0] = a.seq_offsets.clone(memory_format=torch.contiguous_format)

    queries, tokens, batch = a.q.shape[0], a.k.shape[0], a.seq_offsets.shape[0] - 1
    heads, attn_dim, hidden_dim = int(a.q.shape[1]), int(a.q.shape[2]), int(a.v.shape[2])
    slots = jagged.slots(tokens, batch, tiling.block)
    if a.cached:
        slots = batch * launcher.ceil_div(queries // torch.sym_max(batch, 1), tiling.block)
    full = a.min_full_attn_seq_len if a.max_attn_len else 0
    mask = [min(size, 2**30) or None for size in (a.contextual_seq_len, a.max_attn_len, full)]
    device = settings.describe(a.q.device)
    precision = "tf32" if _uses_tf32(a.q, device) else "ieee"
    approximate = device.nvidia and a.q.dtype != torch.float32
    launcher.run(launcher.Launch(
        kernel, a.q, (slots * heads, 1), (*operands, *indices),
        (*gaps, queries, tokens, batch, a.max_seq_len, a.scaling_seqlen, *mask), (a.alpha,),
        (a.causal, a.cached, heads, attn_dim, hidden_dim, precision, approximate, tiling.block, tiling.step),
        tiling.warps, tiling.stages,
    ))  # fmt: skip


def _uses_tf32(q: Tensor, device: settings.Device) -> bool:
    return q.dtype == torch.float32 and device.nvidia and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _head(a: Forward) -> tuple[int, int, settings.Device]:
    return max(int(a.q.shape[2]), int(a.v.shape[2])), a.q.element_size(), settings.describe(a.q.device)


def forward(a: Forward, results: Results) -> None:
    _launch(attention_forward, a, (a.q, a.k, a.v, *results), settings.attention_forward(*_head(a), a.cached))


def backward(a: Backward, results: Results) -> None:
    for served, tiling in settings.attention_backward(*_head(a)):
        grads = [grad if name in served else None for name, grad in zip("qkv", results, strict=True)]
        if any(grad is not None for grad in grads):
            _launch(attention_backward, a, (a.q, a.k, a.v, a.dout, *grads), tiling)
