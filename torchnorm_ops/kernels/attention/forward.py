"""The forward kernel."""

import triton
import triton.language as tl

from .jagged import cells_of, head_rows, load_tile, store_tile, zero_tile
from .mask import rule_type
from .overflow import attempts, overflowed, start_attempt
from .plan import FIELDS, FIRST_QUERY, LENGTH, QUERY_START, ROTATION, START, TARGETS
from .schedule import index_at, key_schedule
from .weights import masked_silu, output_scale


@triton.jit(do_not_specialize=["max_seq_len", "scaling_seqlen", "context", "window", "full"])
def attention_forward(
    q_ptr,
    k_ptr,
    v_ptr,
    out_ptr,
    plan_ptr,
    q_gap,
    k_gap,
    v_gap,
    out_gap,
    q_stride,
    k_stride,
    v_stride,
    out_stride,
    max_seq_len,
    scaling_seqlen,
    context,
    window,
    full,
    alpha,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    CAUSAL: tl.constexpr,
    HAS_TARGETS: tl.constexpr,
    HEADS: tl.constexpr,
    A: tl.constexpr,
    V: tl.constexpr,
    PRECISION: tl.constexpr,
    APPROXIMATE: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
):
    """out[i] = Σ allowed(i, j)·silu(alpha·q[i]·k[j])·v[j] / S. A and V are the head sizes of q and v."""
    entry, head = plan_ptr + (tl.program_id(0) // HEADS).to(tl.int64) * FIELDS, tl.program_id(0) % HEADS
    length, targets = tl.load(entry + LENGTH).to(tl.int32), tl.load(entry + TARGETS).to(tl.int32)
    start, q_start = tl.load(entry + START), tl.load(entry + QUERY_START)
    first = tl.load(entry + FIRST_QUERY).to(tl.int32)
    if length == 0:
        return
    rule = rule_type()(
        length=length, targets=targets if HAS_TARGETS else None, context=context, window=window, full=full
    )
    half_alpha = tl.cast(alpha, tl.float32) * 0.5
    k_rows = head_rows(k_ptr, start, head, k_gap, k_stride, K_STRIDE, A)
    v_rows = head_rows(v_ptr, start, head, v_gap, v_stride, V_STRIDE, V)

    rotation = None if context is None else tl.load(entry + ROTATION).to(tl.int32)
    q_rows = head_rows(q_ptr, q_start, head, q_gap, q_stride, Q_STRIDE, A)
    q = load_tile(q_rows, first, length, BLOCK, A, rotation)
    out = zero_tile(BLOCK, V)
    schedule = key_schedule(first, rotation, rule, BLOCK, STEP, CAUSAL)
    steps = tl.where(targets >= 0, schedule.steps, 0)
    for attempt in tl.static_range(attempts(q.dtype)):
        if attempt == 0 or overflowed(out):
            out, shrink = start_attempt(out, attempt)
            for step in tl.range(steps, num_stages=1 if attempt else None, disable_licm=attempt > 0):
                j = index_at(step, schedule, STEP)
                k = load_tile(k_rows, j, length, STEP, A)
                v = load_tile(v_rows, j, length, STEP, V)
                scores = tl.dot(q, k.T, input_precision=PRECISION)
                weights, _ = masked_silu(
                    scores,
                    half_alpha,
                    first,
                    j,
                    cells_of(BLOCK, STEP),
                    rule,
                    TRANSPOSED=False,
                    CAUSAL=CAUSAL,
                    APPROXIMATE=APPROXIMATE,
                )
                out = tl.dot((weights * shrink).to(v.dtype), v, out, input_precision=PRECISION)
            out /= shrink
    out_rows = head_rows(out_ptr, q_start, head, out_gap, out_stride, OUT_STRIDE, V)
    out *= output_scale(max_seq_len, scaling_seqlen)
    store_tile(out_rows, first, length, out, V, rotation)
