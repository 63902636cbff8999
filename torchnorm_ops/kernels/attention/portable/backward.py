"""The backward kernel."""

import triton
import triton.language as tl

from ...runtime.overlap import wait_for_last_kernel
from ..bias.buckets import lookups, steps_with
from ..bias.lookup import bias_type, half_bias
from ..tile.jagged import cells_of, head_rows, load_tile, tile_of
from ..tile.mask import rule_type
from ..tile.overflow import attempts, overflowed, start_attempt
from ..tile.projection import (
    first_column,
    load_before_silu,
    projected_width,
    projection_type,
    store_sums,
    through_silu,
)
from ..tile.ranges import ALL_GROUPS, LIST_SIZE, prefetch, ranges_of, step_count, streamed_at
from ..tile.schedule import key_schedule, query_schedule
from ..tile.weights import masked_silu, output_scale
from ..work.plan import FIELDS, FIRST_KEY, FIRST_QUERY, LENGTH, QUERY_START, ROTATION, START, TARGETS


@triton.jit
def store_gradient(rows, values, projection, start, column, first, length, rotation, SIZE: tl.constexpr):
    """`column` is where this head's gradient starts in the projection."""
    cells = cells_of(values.shape[0], values.shape[1])
    pointers, mask = tile_of(rows, first, length, rotation, cells, SIZE)
    values = values.to(pointers.dtype.element_ty)  # ahead of the silu, as in the Hopper kernel
    if projection.before_silu_ptr is not None:
        values = through_silu(
            values, load_before_silu(projection, start, column, first, length, rotation, cells, SIZE)
        )
    tl.store(pointers, values, mask)
    if projection.partials_ptr is not None:
        store_sums(projection.partials_ptr + column, values, mask, cells, SIZE)


@triton.jit(
    do_not_specialize=["max_seq_len", "scaling_seqlen", "context", "window", "full", "reach", "count"]
)
def attention_backward(
    q_ptr,
    k_ptr,
    v_ptr,
    dout_ptr,
    dq_ptr,
    dk_ptr,
    dv_ptr,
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
    before_silu_ptr,
    partials_ptr,
    before_silu_stride,
    q_gap,
    k_gap,
    v_gap,
    dout_gap,
    dq_gap,
    dk_gap,
    dv_gap,
    q_stride,
    k_stride,
    v_stride,
    dout_stride,
    dq_stride,
    dk_stride,
    dv_stride,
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
    DOUT_STRIDE: tl.constexpr,
    DQ_STRIDE: tl.constexpr,
    DK_STRIDE: tl.constexpr,
    DV_STRIDE: tl.constexpr,
    CAUSAL: tl.constexpr,
    HAS_TARGETS: tl.constexpr,
    LAST_ROWS: tl.constexpr,
    RANGES: tl.constexpr,
    HEADS: tl.constexpr,
    A: tl.constexpr,
    V: tl.constexpr,
    A_COLUMNS: tl.constexpr,
    V_COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
    APPROXIMATE: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
):
    """Serves its tokens as keys, then as queries, for whichever gradients it is given.

    If only the LAST_ROWS are queries, keys and queries have a plan each, and so a launch each.
    With s = alpha·q[i]·k[j] + bias(i, j), and sums over the allowed pairs:

    dscore = alpha·silu'(s)·(dout[i]·v[j]) / S
    dq[i]  = Σ dscore·k[j]        dk[j] = Σ dscore·q[i]        dv[j] = Σ silu(s)·dout[i] / S
    """
    wait_for_last_kernel(OVERLAP)
    slot, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    entry = plan_ptr + slot * FIELDS
    length, targets = tl.load(entry + LENGTH).to(tl.int32), tl.load(entry + TARGETS).to(tl.int32)
    start, first = tl.load(entry + START), tl.load(entry + FIRST_KEY).to(tl.int32)
    first_query = tl.load(entry + FIRST_QUERY).to(tl.int32)
    q_start = tl.load(entry + QUERY_START) if LAST_ROWS else start
    if length == 0:
        return
    if RANGES and OVERLAP and not LAST_ROWS:
        own = tl.minimum(first + tl.arange(0, BLOCK), length - 1)
        prefetch(ranges_ptr + (start + own) * RANGES)  # for the tiles on the diagonal
        prefetch(query_visits_ptr + slot * LIST_SIZE)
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
    half_alpha, scale = tl.cast(alpha, tl.float32) * 0.5, output_scale(max_seq_len, scaling_seqlen)
    row, column = cells_of(BLOCK, STEP)
    q_rows = head_rows(q_ptr, q_start, head, q_gap, q_stride, Q_STRIDE, A)
    k_rows = head_rows(k_ptr, start, head, k_gap, k_stride, K_STRIDE, A)
    v_rows = head_rows(v_ptr, start, head, v_gap, v_stride, V_STRIDE, V)
    dout_rows = head_rows(dout_ptr, q_start, head, dout_gap, dout_stride, DOUT_STRIDE, V)
    own_partials = (
        None if partials_ptr is None else partials_ptr + slot * projected_width(HEADS, A, V, LAST_ROWS)
    )
    projection = projection_type()(before_silu_ptr, before_silu_stride, own_partials)

    if dk_ptr is not None or dv_ptr is not None:
        own_k = load_tile(k_rows, first, length, BLOCK, A_COLUMNS, A)
        own_v = load_tile(v_rows, first, length, BLOCK, V_COLUMNS, V)
        dk, dv = tl.zeros((BLOCK, A_COLUMNS), tl.float32), tl.zeros((BLOCK, V_COLUMNS), tl.float32)
        ranges = ranges_of(ranges_ptr, key_visits_ptr, q_start, slot, ALL_GROUPS, RANGES) if RANGES else None
        schedule = query_schedule(first, first_query if LAST_ROWS else None, rule, BLOCK, STEP, CAUSAL)
        steps = tl.where(targets >= 0, step_count(schedule, ranges), 0)
        for attempt in tl.static_range(attempts(own_k.dtype)):
            if (
                attempt == 0
                or (dk_ptr is not None and overflowed(dk))
                or (dv_ptr is not None and overflowed(dv))
            ):
                dk, dk_shrink = start_attempt(dk, attempt > 0)
                dv, dv_shrink = start_attempt(dv, attempt > 0)
                for search in tl.static_range(lookups(time_ptr)):
                    for step in tl.range(
                        steps_with(search, steps, cells_ptr),
                        num_stages=1 if attempt or search else None,
                        disable_licm=attempt + search > 0,
                    ):
                        i = streamed_at(step, schedule, ranges, STEP)
                        offset = half_bias(bias, i, first, column, row, rule, search, PTX) if BIASED else None
                        q = load_tile(q_rows, i, length, STEP, A_COLUMNS, A)
                        dout = load_tile(dout_rows, i, length, STEP, V_COLUMNS, V)
                        scores = tl.dot(own_k, q.T, input_precision=PRECISION)
                        dweights = tl.dot(own_v, dout.T, input_precision=PRECISION)
                        weights, derivative = masked_silu(
                            scores,
                            half_alpha,
                            offset,
                            i,
                            first,
                            (row, column),
                            rule,
                            ranges,
                            step,
                            TRANSPOSED=True,
                            CAUSAL=CAUSAL,
                            RANGES=RANGES,
                            APPROXIMATE=APPROXIMATE,
                        )
                        dv = tl.dot((weights * dv_shrink).to(q.dtype), dout, dv, input_precision=PRECISION)
                        dscores = dweights + dweights * derivative
                        dk = tl.dot((dscores * dk_shrink).to(q.dtype), q, dk, input_precision=PRECISION)
                dk, dv = dk / dk_shrink, dv / dv_shrink
        if dk_ptr is not None:
            dk_rows = head_rows(dk_ptr, start, head, dk_gap, dk_stride, DK_STRIDE, A)
            place = first_column(head, "k", HEADS, A, V, LAST_ROWS)
            store_gradient(
                dk_rows, dk * (half_alpha * scale), projection, start, place, first, length, None, A
            )
        if dv_ptr is not None:
            dv_rows = head_rows(dv_ptr, start, head, dv_gap, dv_stride, DV_STRIDE, V)
            place = first_column(head, "v", HEADS, A, V, LAST_ROWS)
            store_gradient(dv_rows, dv * scale, projection, start, place, first, length, None, V)

    if dq_ptr is not None:
        first = first_query
        rotation = None if context is None else tl.load(entry + ROTATION).to(tl.int32)
        own_q = load_tile(q_rows, first, length, BLOCK, A_COLUMNS, A, rotation)
        own_dout = load_tile(dout_rows, first, length, BLOCK, V_COLUMNS, V, rotation)
        dq = tl.zeros((BLOCK, A_COLUMNS), tl.float32)
        ranges = (
            ranges_of(ranges_ptr, query_visits_ptr, q_start, slot, ALL_GROUPS, RANGES) if RANGES else None
        )
        schedule = key_schedule(first, rotation, rule, BLOCK, STEP, CAUSAL)
        steps = tl.where(targets >= 0, step_count(schedule, ranges), 0)
        for attempt in tl.static_range(attempts(own_q.dtype)):
            if attempt == 0 or overflowed(dq):
                dq, dq_shrink = start_attempt(dq, attempt > 0)
                for search in tl.static_range(lookups(time_ptr)):
                    for step in tl.range(
                        steps_with(search, steps, cells_ptr),
                        num_stages=1 if attempt or search else None,
                        disable_licm=attempt + search > 0,
                    ):
                        j = streamed_at(step, schedule, ranges, STEP)
                        offset = half_bias(bias, first, j, row, column, rule, search, PTX) if BIASED else None
                        k = load_tile(k_rows, j, length, STEP, A_COLUMNS, A)
                        v = load_tile(v_rows, j, length, STEP, V_COLUMNS, V)
                        scores = tl.dot(own_q, k.T, input_precision=PRECISION)
                        dweights = tl.dot(own_dout, v.T, input_precision=PRECISION)
                        _, derivative = masked_silu(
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
                        dscores = dweights + dweights * derivative
                        dq = tl.dot((dscores * dq_shrink).to(k.dtype), k, dq, input_precision=PRECISION)
                dq /= dq_shrink
        dq_rows = head_rows(dq_ptr, q_start, head, dq_gap, dq_stride, DQ_STRIDE, A)
        place = first_column(head, "q", HEADS, A, V, LAST_ROWS)
        store_gradient(
            dq_rows, dq * (half_alpha * scale), projection, start, place, first, length, rotation, A
        )
