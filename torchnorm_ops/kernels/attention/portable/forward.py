"""The forward kernel."""

import triton
import triton.language as tl

from ...runtime.overlap import let_next_kernel_start, wait_for_last_kernel
from ..bias.buckets import lookups, steps_with
from ..bias.lookup import bias_type, half_bias
from ..tile.jagged import cells_of, head_rows, load_tile, store_tile
from ..tile.mask import rule_type
from ..tile.overflow import attempts, overflowed, start_attempt
from ..tile.ranges import ALL_GROUPS, ranges_of, step_count, streamed_at
from ..tile.schedule import key_schedule, steps_before
from ..tile.weights import masked_silu, output_scale
from ..work.plan import (
    CACHED,
    FIELDS,
    FIRST_QUERY,
    LENGTH,
    PART,
    PARTS,
    QUERY_START,
    ROTATION,
    START,
    TABLE_ROW,
    TARGETS,
)
from .pages import cache_type, load_paged_tile, paged_times, pages_type, places_of
from .parts import part_rows

# Loops 0 and 1 are the two of `lookups`. One ahead of them takes the tiles that lie wholly in a paged cache,
# since choosing each row's source would cost those a tenth more time.
CACHED_LOOP = tl.constexpr(-1)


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
    do_not_specialize=[
        "max_seq_len",
        "scaling_seqlen",
        "context",
        "window",
        "full",
        "reach",
        "count",
        "page_count",
    ]
)
def attention_forward(
    q_ptr,
    k_ptr,
    v_ptr,
    out_ptr,
    parts_ptr,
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
    k_cache_ptr,
    v_cache_ptr,
    time_cache_ptr,
    page_table_ptr,
    page_count,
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
    PAGE_SIZE: tl.constexpr,
    K_PAGE: tl.constexpr,
    K_SLOT: tl.constexpr,
    K_HEAD: tl.constexpr,
    K_COLUMN: tl.constexpr,
    V_PAGE: tl.constexpr,
    V_SLOT: tl.constexpr,
    V_HEAD: tl.constexpr,
    V_COLUMN: tl.constexpr,
    TIME_PAGE: tl.constexpr,
    TIME_SLOT: tl.constexpr,
    CAUSAL: tl.constexpr,
    HAS_TARGETS: tl.constexpr,
    CLEARS: tl.constexpr,
    RANGES: tl.constexpr,
    HEADS: tl.constexpr,
    SHARE: tl.constexpr,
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
    """out[i] = Σ allowed(i, j)·silu(alpha·q[i]·k[j] + bias(i, j))·v[j] / S.

    A and V are the head sizes of q and v, which tiles pad to A_COLUMNS and V_COLUMNS. A program serves SHARE
    heads, which look the bias up once for all.
    `pages.py` describes the arguments for a cache, and `parts.py` where the sums of a split tile go.
    """
    wait_for_last_kernel(OVERLAP)
    let_next_kernel_start(OVERLAP and parts_ptr is not None)
    PROGRAMS: tl.constexpr = HEADS // SHARE  # for each slot
    slot, head = (tl.program_id(0) // PROGRAMS).to(tl.int64), tl.program_id(0) % PROGRAMS * SHARE
    entry = plan_ptr + slot * FIELDS
    length, targets = tl.load(entry + LENGTH).to(tl.int32), tl.load(entry + TARGETS).to(tl.int32)
    start, q_start = tl.load(entry + START), tl.load(entry + QUERY_START)
    first = tl.load(entry + FIRST_QUERY).to(tl.int32)
    if parts_ptr is not None:
        part, parts = tl.load(entry + PART).to(tl.int32), tl.load(entry + PARTS).to(tl.int32)
    if PAGE_SIZE is not None:
        table_ptr, cached = page_table_ptr + tl.load(entry + TABLE_ROW), tl.load(entry + CACHED).to(tl.int32)
        pages = pages_type()(table_ptr, cached, page_count)
        k_cache = cache_type()(k_cache_ptr, K_PAGE, K_SLOT, K_HEAD, K_COLUMN)
        v_cache = cache_type()(v_cache_ptr, V_PAGE, V_SLOT, V_HEAD, V_COLUMN)
    if time_cache_ptr is not None:
        time_cache, new_times = (
            cache_type()(time_cache_ptr, TIME_PAGE, TIME_SLOT, 0, 0),
            key_times_ptr + start,
        )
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
    first_step, steps = 0, tl.where(targets >= 0, step_count(schedule, ranges), 0)
    if parts_ptr is not None:
        first_step = part * tl.cdiv(steps, parts)
        steps = tl.minimum(first_step + tl.cdiv(steps, parts), steps)
    HAS_CACHED_LOOP: tl.constexpr = PAGE_SIZE is not None and not RANGES and not BIASED
    if HAS_CACHED_LOOP:
        after_cached = tl.maximum(tl.minimum(steps_before(cached, schedule, STEP), steps), first_step)

    q, out = (), ()  # a tile for each head
    for n in tl.static_range(SHARE):
        q_rows = head_rows(q_ptr, q_start, head + n, q_gap, q_stride, Q_STRIDE, A)
        q += (load_tile(q_rows, first, length, BLOCK, A_COLUMNS, A, rotation),)
        out += (tl.zeros((BLOCK, V_COLUMNS), tl.float32),)
    # A page that no query sees may hold NaN, which a weight of 0 does not hide. If any sum shows that, one
    # more attempt clears the values without a weight.
    for attempt in tl.static_range(attempts(q[0].dtype) + CLEARS):
        if attempt == 0 or any_overflowed(out):
            shrink = ()
            for n in tl.static_range(SHARE):
                zeros, factors = start_attempt(out[n], attempt > CLEARS)
                out = with_item(out, n, zeros)
                shrink += (factors,)
            for loop in tl.static_range(
                CACHED_LOOP if HAS_CACHED_LOOP and attempt == 0 else 0, lookups(time_ptr)
            ):
                low = after_cached if HAS_CACHED_LOOP and attempt == 0 and loop == 0 else first_step
                high = after_cached if loop == CACHED_LOOP else steps_with(loop, steps, cells_ptr)
                if not HAS_CACHED_LOOP or low < high:  # even an empty loop starts its pipeline
                    for step in tl.range(
                        low,
                        high,
                        num_stages=1 if attempt or loop > 0 else None,
                        disable_licm=attempt + loop > 0,
                    ):
                        j, times = streamed_at(step, schedule, ranges, STEP), None
                        if time_cache_ptr is not None:
                            places = places_of(pages, j, column, PAGE_SIZE, STEP)
                            times = paged_times(
                                time_cache, places, new_times, j + column, cached, length, PTX
                            )
                        offset = (
                            half_bias(bias, first, j, row, column, rule, loop, PTX, times) if BIASED else None
                        )
                        for n in tl.static_range(SHARE):
                            k_rows = head_rows(k_ptr, start, head + n, k_gap, k_stride, K_STRIDE, A)
                            v_rows = head_rows(v_ptr, start, head + n, v_gap, v_stride, V_STRIDE, V)
                            if PAGE_SIZE is None:
                                k = load_tile(k_rows, j, length, STEP, A_COLUMNS, A)
                                v = load_tile(v_rows, j, length, STEP, V_COLUMNS, V)
                            else:
                                at = places_of(pages, j, tl.arange(0, STEP)[:, None], PAGE_SIZE, STEP)
                                k = load_paged_tile(
                                    k_cache,
                                    head + n,
                                    at,
                                    k_rows,
                                    j,
                                    length,
                                    A_COLUMNS,
                                    A,
                                    loop == CACHED_LOOP,
                                    PTX,
                                )
                                v = load_paged_tile(
                                    v_cache,
                                    head + n,
                                    at,
                                    v_rows,
                                    j,
                                    length,
                                    V_COLUMNS,
                                    V,
                                    loop == CACHED_LOOP,
                                    PTX,
                                )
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
                            if CLEARS and attempt > 0:
                                has_weight = ((weights != 0) & (first + row < length)).to(tl.int32)
                                v = tl.where(tl.max(has_weight, 0)[:, None] > 0, v, tl.zeros_like(v))
                            weights = (weights * shrink[n]).to(v.dtype)
                            out = with_item(out, n, tl.dot(weights, v, out[n], input_precision=PRECISION))
            for n in tl.static_range(SHARE):
                out = with_item(out, n, out[n] / shrink[n])
    for n in tl.static_range(SHARE):
        sums = out[n] * output_scale(max_seq_len, scaling_seqlen)
        if parts_ptr is not None and parts > 1:
            rows = length - first if rotation is None else length + rotation - first
            store_tile(
                part_rows(parts_ptr, slot, head + n, HEADS, BLOCK, V), tl.zeros_like(first), rows, sums, V
            )
        else:
            out_rows = head_rows(out_ptr, q_start, head + n, out_gap, out_stride, OUT_STRIDE, V)
            store_tile(out_rows, first, length, sums, V, rotation)
