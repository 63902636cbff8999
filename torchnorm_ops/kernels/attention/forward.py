"""The forward kernel."""

import triton
import triton.language as tl

from .bias import bias_type, half_bias
from .buckets import lookups, steps_with
from .jagged import cells_of, head_rows, load_tile, store_tile, zero_tile
from .mask import rule_type
from .overflow import attempts, overflowed, start_attempt
from .plan import FIELDS, FIRST_QUERY, LENGTH, QUERY_START, ROTATION, START, TARGETS
from .ranges import ALL_GROUPS, ranges_of, step_count, streamed_at
from .schedule import key_schedule
from .weights import masked_silu, output_scale


@triton.jit
def with_item(tiles, INDEX: tl.constexpr, tile):
    changed = ()
    for n in tl.static_range(len(tiles)):
        changed += (tile if n == INDEX else tiles[n],)
    return changed


@triton.jit
def any_overflowed(tiles):
    found = overflowed(tiles[0])
    for n in tl.static_range(1, len(tiles)):
        found |= overflowed(tiles[n])
    return found


@triton.jit(
    do_not_specialize=["max_seq_len", "scaling_seqlen", "context", "window", "full", "reach", "count"]
)
def attention_forward(
    q_ptr,
    k_ptr,
    v_ptr,
    out_ptr,
    plan_ptr,
    ranges_ptr,
    query_visits_ptr,
    key_visits_ptr,
    position_ptr,
    time_ptr,
    boundaries_ptr,
    cells_ptr,
    query_times_ptr,
    key_times_ptr,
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
    reach,
    count,
    alpha,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    CAUSAL: tl.constexpr,
    HAS_TARGETS: tl.constexpr,
    RANGES: tl.constexpr,
    HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    A: tl.constexpr,
    V: tl.constexpr,
    PRECISION: tl.constexpr,
    APPROXIMATE: tl.constexpr,
    PTX: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
):
    """out[i] = Σ allowed(i, j)·silu(alpha·q[i]·k[j] + bias(i, j))·v[j] / S.

    A and V are the head sizes of q and v. A program serves SHARE heads, which look the bias up once for all.
    """
    PROGRAMS: tl.constexpr = HEADS // SHARE  # for each slot
    slot, head = (tl.program_id(0) // PROGRAMS).to(tl.int64), tl.program_id(0) % PROGRAMS * SHARE
    entry = plan_ptr + slot * FIELDS
    length, targets = tl.load(entry + LENGTH).to(tl.int32), tl.load(entry + TARGETS).to(tl.int32)
    start, q_start = tl.load(entry + START), tl.load(entry + QUERY_START)
    first = tl.load(entry + FIRST_QUERY).to(tl.int32)
    if length == 0:
        return
    rule = rule_type()(
        length=length, targets=targets if HAS_TARGETS else None, context=context, window=window, full=full
    )
    BIASED: tl.constexpr = position_ptr is not None or time_ptr is not None
    bias = bias_type()(
        position_ptr,
        reach,
        time_ptr,
        boundaries_ptr,
        count,
        cells_ptr,
        query_times_ptr,
        q_start,
        key_times_ptr,
        start,
    )
    half_alpha = tl.cast(alpha, tl.float32) * 0.5
    row, column = cells_of(BLOCK, STEP)
    rotation = None if context is None else tl.load(entry + ROTATION).to(tl.int32)
    ranges = ranges_of(ranges_ptr, query_visits_ptr, q_start, slot, ALL_GROUPS, RANGES) if RANGES else None
    schedule = key_schedule(first, rotation, rule, BLOCK, STEP, CAUSAL)
    steps = tl.where(targets >= 0, step_count(schedule, ranges), 0)

    q, out = (), ()  # a tile for each head
    for n in tl.static_range(SHARE):
        q_rows = head_rows(q_ptr, q_start, head + n, q_gap, q_stride, Q_STRIDE, A)
        q += (load_tile(q_rows, first, length, BLOCK, A, rotation),)
        out += (zero_tile(BLOCK, V),)
    for attempt in tl.static_range(attempts(q[0].dtype)):
        if attempt == 0 or any_overflowed(out):
            shrink = ()
            for n in tl.static_range(SHARE):
                zeros, factors = start_attempt(out[n], attempt)
                out = with_item(out, n, zeros)
                shrink += (factors,)
            for search in tl.static_range(lookups(time_ptr)):
                for step in tl.range(
                    steps_with(search, steps, cells_ptr),
                    num_stages=1 if attempt or search else None,
                    disable_licm=attempt + search > 0,
                ):
                    j = streamed_at(step, schedule, ranges, STEP)
                    offset = half_bias(bias, first, j, row, column, rule, search, PTX) if BIASED else None
                    for n in tl.static_range(SHARE):
                        k_rows = head_rows(k_ptr, start, head + n, k_gap, k_stride, K_STRIDE, A)
                        v_rows = head_rows(v_ptr, start, head + n, v_gap, v_stride, V_STRIDE, V)
                        k, v = load_tile(k_rows, j, length, STEP, A), load_tile(v_rows, j, length, STEP, V)
                        scores = tl.dot(q[n], k.T, input_precision=PRECISION)
                        weights, _ = masked_silu(
                            scores,
                            half_alpha,
                            offset,
                            first,
                            j,
                            (row, column),
                            rule,
                            ranges,
                            step,
                            TRANSPOSED=False,
                            CAUSAL=CAUSAL,
                            RANGES=RANGES,
                            APPROXIMATE=APPROXIMATE,
                        )
                        weights = (weights * shrink[n]).to(v.dtype)
                        out = with_item(out, n, tl.dot(weights, v, out[n], input_precision=PRECISION))
            for n in tl.static_range(SHARE):
                out = with_item(out, n, out[n] / shrink[n])
    for n in tl.static_range(SHARE):
        out_rows = head_rows(out_ptr, q_start, head + n, out_gap, out_stride, OUT_STRIDE, V)
        store_tile(out_rows, first, length, out[n] * output_scale(max_seq_len, scaling_seqlen), V, rotation)
