"""The kernel for the gradients of the bias tables. It runs only if one is needed."""

import triton
import triton.language as tl

from ..tile.jagged import cells_of, head_rows, tile_of
from ..tile.mask import merged_context, position, rule_type, target_position
from ..tile.ranges import ALL_GROUPS, ranges_of, step_count, streamed_at
from ..tile.schedule import key_schedule
from ..tile.weights import masked, output_scale, silu_and_derivative
from ..work.plan import FIELDS, FIRST_QUERY, LENGTH, QUERY_START, START, TARGETS
from ..work.tiling import TABLE_ROW_BYTES
from .buckets import CROWDED, time_bucket
from .histogram import add_by_diagonal, add_by_entry, add_by_thread, add_up_threads, clear
from .lookup import bias_type, fetch, half_position_bias

ROW_BYTES = tl.constexpr(TABLE_ROW_BYTES)


@triton.jit
def load_columns(
    rows, first, length, first_column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SIZE: tl.constexpr
):
    row, column = cells_of(ROWS, COLUMNS)
    pointers, mask = tile_of(rows, first, length, None, (row, first_column + column), SIZE)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def dots(
    query_rows,
    key_rows,
    first_i,
    first_j,
    length,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    PADDED: tl.constexpr,
    SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Of a tile of queries and one of keys. A wide head takes several turns."""
    COLUMNS: tl.constexpr = min(
        PADDED, 8 * ROW_BYTES // query_rows.pointer.dtype.element_ty.primitive_bitwidth
    )
    sums = tl.zeros((BLOCK, STEP), tl.float32)
    for column in range(0, SIZE, COLUMNS):
        queries = load_columns(query_rows, first_i, length, column, BLOCK, COLUMNS, SIZE)
        keys = load_columns(key_rows, first_j, length, column, STEP, COLUMNS, SIZE)
        sums = tl.dot(queries, keys.T, sums, input_precision=PRECISION)
    return sums


@triton.jit
def by_position(values, first, rule, AXIS: tl.constexpr):
    """Adds up the tokens that share a position, as context and targets do.

    Positions then rise by one along the axis. Also returns the one at which they start.
    """
    last, origin = values.shape[AXIS] - 1, first
    if rule.context is not None or rule.targets is not None:
        end = rule.length + last if rule.targets is None else target_position(rule) + merged_context(rule)
        low = tl.minimum(tl.maximum(merged_context(rule) - first, 0), last)
        high = tl.minimum(tl.maximum(end - first, 0), last)
        place = cells_of(values.shape[0], values.shape[1])[AXIS]
        if rule.context is not None and low > 0:
            sums = tl.sum(tl.where(place <= low, values, 0.0), AXIS, keep_dims=True)
            values = tl.where(place > low, values, tl.where(place == low, sums, 0.0))
        if rule.targets is not None and high < last:
            sums = tl.sum(tl.where(place >= high, values, 0.0), AXIS, keep_dims=True)
            values = tl.where(place < high, values, tl.where(place == high, sums, 0.0))
        origin = position(first + low, rule) - low
    return values, origin


@triton.jit(
    do_not_specialize=[
        "slots",
        "max_seq_len",
        "scaling_seqlen",
        "context",
        "window",
        "full",
        "reach",
        "count",
    ]
)
def attention_table_gradients(
    q_ptr,
    k_ptr,
    v_ptr,
    dout_ptr,
    dposition_ptr,
    dtime_ptr,
    dtime_by_thread_ptr,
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
    dout_gap,
    q_stride,
    k_stride,
    v_stride,
    dout_stride,
    slots,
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
    SEARCH: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
):
    """dbias(i, j) = Σ over the heads of silu'(s)·(dout[i]·v[j]) / S, added to the pair's entries.

    The heads share the bias, so a pair of tiles is looked up and added once for them all. The grid's first
    axis shares out the plan's slots, and its second their steps. Each program has a row of partial sums.

    It is launched with and without SEARCH, and returns at once from the wrong one. With both loops in one
    kernel, ptxas would wait for each lookup before starting the next.
    """
    tl.static_assert(not OVERLAP)
    if cells_ptr is not None and tl.load(cells_ptr + CROWDED) != SEARCH:
        return
    program = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    if dposition_ptr is not None:
        dposition_ptr += program * (2 * reach + 1)
        clear(dposition_ptr, 2 * reach + 1)
    if dtime_ptr is not None:
        dtime_ptr += program * (count + 1)
        if dtime_by_thread_ptr is None:
            clear(dtime_ptr, count + 1)
    THREADS: tl.constexpr = 2 * BLOCK  # a warp for every 16 rows
    if dtime_by_thread_ptr is not None:
        dtime_by_thread_ptr += program * (count + 1) * THREADS
        clear(dtime_by_thread_ptr, (count + 1) * THREADS)
    half_alpha, scale = tl.cast(alpha, tl.float32) * 0.5, output_scale(max_seq_len, scaling_seqlen)
    row, column = cells_of(BLOCK, STEP)

    first_step, turns = tl.program_id(1), tl.num_programs(1)
    for slot in tl.range(
        tl.program_id(0).to(tl.int64), slots, tl.num_programs(0), num_stages=1, disable_licm=True
    ):
        entry = plan_ptr + slot * FIELDS
        length, targets = tl.load(entry + LENGTH).to(tl.int32), tl.load(entry + TARGETS).to(tl.int32)
        start, first = tl.load(entry + START), tl.load(entry + FIRST_QUERY).to(tl.int32)
        q_start = tl.load(entry + QUERY_START) if LAST_ROWS else start
        rule = rule_type()(
            length=length, targets=targets if HAS_TARGETS else None, context=context, window=window, full=full
        )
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
        ranges = (
            ranges_of(ranges_ptr, query_visits_ptr, q_start, slot, ALL_GROUPS, RANGES) if RANGES else None
        )
        schedule = key_schedule(first, 0, rule, BLOCK, STEP, CAUSAL)
        steps = tl.where((length > 0) & (targets >= 0), step_count(schedule, ranges), 0)
        if first_step < steps:  # which keeps what is hoisted from reading an empty sequence's times
            for step in tl.range(first_step, steps, turns, num_stages=1, disable_licm=True):
                first_j, zero = streamed_at(step, schedule, ranges, STEP), step >> 30
                # That zero keeps the compiler from holding addresses in registers from step to step.
                i, j = first + row, first_j + column
                dbias = tl.zeros((BLOCK, STEP), tl.float32)
                offset = dbias
                if position_ptr is not None:
                    offset = half_position_bias(bias, first, first_j, row, column, rule, PTX)
                if time_ptr is not None:
                    bucket = time_bucket(bias, i, j, length, SEARCH, PTX)
                    offset += fetch(time_ptr + bucket, PTX)
                for head in range(HEADS):
                    q_rows = head_rows(q_ptr, q_start + zero, head, q_gap, q_stride, Q_STRIDE, A)
                    k_rows = head_rows(k_ptr, start + zero, head, k_gap, k_stride, K_STRIDE, A)
                    v_rows = head_rows(v_ptr, start + zero, head, v_gap, v_stride, V_STRIDE, V)
                    dout_rows = head_rows(
                        dout_ptr, q_start + zero, head, dout_gap, dout_stride, DOUT_STRIDE, V
                    )
                    scores = dots(
                        q_rows, k_rows, first, first_j, length, BLOCK, STEP, A_COLUMNS, A, PRECISION
                    )
                    dweights = dots(
                        dout_rows, v_rows, first, first_j, length, BLOCK, STEP, V_COLUMNS, V, PRECISION
                    )
                    _, derivative = silu_and_derivative(scores * half_alpha + offset, APPROXIMATE)
                    dbias += dweights + dweights * derivative
                dbias *= 0.5 * scale
                dbias = masked(
                    dbias,
                    0.0,
                    first,
                    first_j,
                    (row, column),
                    rule,
                    ranges,
                    step,
                    TRANSPOSED=False,
                    CAUSAL=CAUSAL,
                    RANGES=RANGES,
                )

                tl.debug_barrier()
                if dtime_by_thread_ptr is not None:
                    add_by_thread(dtime_by_thread_ptr, dbias, bucket, THREADS)
                elif dtime_ptr is not None:
                    add_by_entry(dtime_ptr, dbias, bucket)
                if dposition_ptr is not None:
                    dbias, query_origin = by_position(dbias, first, rule, AXIS=0)
                    dbias, key_origin = by_position(dbias, first_j, rule, AXIS=1)
                    add_by_diagonal(dposition_ptr, 2 * reach, dbias, key_origin - query_origin + reach, zero)
        first_step = (first_step + turns - steps % turns) % turns
    if dtime_by_thread_ptr is not None:
        tl.debug_barrier()
        add_up_threads(dtime_ptr, dtime_by_thread_ptr, count + 1, THREADS)
