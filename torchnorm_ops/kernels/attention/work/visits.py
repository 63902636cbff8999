"""A small kernel that prepares key ranges for `ranges.py`: it lists the tiles that each tile must visit.

It works on groups of STEP rows. For each of the R ranges, a group of queries has a hull, outside which none
of them sees a key, and a core, which all of them see. A first launch finds those, and lists each tile's keys.
Backward's second launch reads them back, and lists each tile's queries.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .... import internals
from ....meta.common import Empty
from ....meta.hstu.attention import Forward
from ...common.offsets import clamp
from ...runtime.device import Device
from ...runtime.launcher import Launcher
from ...runtime.layout import contiguous
from ...runtime.overlap import can_overlap, let_next_kernel_start, wait_for_last_kernel
from ..tile.mask import rule_sizes, rule_type
from ..tile.ranges import HIGH, LIST_SIZE, LISTED, LOW, MOST_GROUPS, STEPS, TILES, WHOLE_END
from ..tile.schedule import index_at, schedule_for, steps_before
from .plan import FIELDS, FIRST_KEY, FIRST_QUERY, LENGTH, QUERY_START, TARGETS, Planner, mirrored

NEVER = tl.constexpr(2**31 - 1)
CHUNK = tl.constexpr(32)  # tiles that are listed at once
BOUNDS = tl.constexpr(4)  # the start and end of a hull, then of a core, kept at the group's first row
_NO_LISTS: dict[str, Any] = dict(ranges_ptr=None, query_visits_ptr=None, key_visits_ptr=None)


@triton.jit
def hull_and_core(start, end, valid):
    """Of one range, for each group of queries."""
    return (
        tl.min(tl.where(start < end, start, NEVER), 1, keep_dims=True),
        tl.max(tl.where(start < end, end, 0), 1, keep_dims=True),
        tl.max(start, 1, keep_dims=True),
        tl.min(tl.where(valid, end, NEVER), 1, keep_dims=True),
    )


@triton.jit(do_not_specialize=["context", "window", "full"])
def attention_visits(
    key_ranges_ptr,
    plan_ptr,
    ranges_ptr,
    bounds_ptr,
    visits_ptr,
    context,
    window,
    full,
    RANGES: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    CAUSAL: tl.constexpr,
    HAS_TARGETS: tl.constexpr,
    AS_KEYS: tl.constexpr,
    MIRRORS_KEYS: tl.constexpr,
    LAST_ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """visits[slot] = the list of that slot's tile. Each group has a row of every tensor."""
    tl.static_assert(BLOCK <= MOST_GROUPS * STEP)
    let_next_kernel_start(OVERLAP)
    wait_for_last_kernel(OVERLAP)
    slot = tl.program_id(0).to(tl.int64)
    entry, own_ptr = plan_ptr + slot * FIELDS, visits_ptr + slot * LIST_SIZE
    length, targets = tl.load(entry + LENGTH).to(tl.int32), tl.load(entry + TARGETS).to(tl.int32)
    q_start, first = (
        tl.load(entry + QUERY_START),
        tl.load(entry + (FIRST_KEY if AS_KEYS else FIRST_QUERY)).to(tl.int32),
    )
    first_query = tl.load(entry + FIRST_QUERY).to(tl.int32) if AS_KEYS and LAST_ROWS else None
    if length == 0:
        return
    if AS_KEYS and MIRRORS_KEYS:
        first = mirrored(first, length, BLOCK)
    length = tl.where(targets >= 0, length, 0)  # the padding gets empty lists
    rule = rule_type()(
        length=length, targets=targets if HAS_TARGETS else None, context=context, window=window, full=full
    )
    group = tl.arange(0, MOST_GROUPS)[:, None]
    own = first + group * STEP
    has_rows = (group * STEP < BLOCK) & (own >= 0) & (own < length)

    own_bounds = ()
    for index in tl.static_range(0 if AS_KEYS else RANGES):
        i = own + tl.arange(0, STEP)[None, :]
        place, valid = (q_start + i) * RANGES + index, has_rows & (i < length)
        start = clamp(tl.load(key_ranges_ptr + 2 * place, valid, other=0), length).to(tl.int32)
        end = clamp(tl.load(key_ranges_ptr + 2 * place + 1, valid, other=0), length).to(tl.int32)
        tl.store(ranges_ptr + place, (tl.maximum(end - start, 0).to(tl.int64) << 32) | start, valid)
        own_bounds += (hull_and_core(start, end, valid),)
        for n in tl.static_range(0 if bounds_ptr is None else BOUNDS):
            tl.store(
                bounds_ptr + ((q_start + own) * RANGES + index) * BOUNDS + n, own_bounds[index][n], has_rows
            )

    of_tile = schedule_for(first, 0, first_query, rule, BLOCK, STEP, CAUSAL, AS_KEYS)
    of_group = schedule_for(own, 0, first_query, rule, STEP, STEP, CAUSAL, AS_KEYS)
    low = tl.full((MOST_GROUPS, CHUNK), NEVER, tl.int32)
    high, whole_end, count = tl.zeros_like(low), low, 0
    for chunk in range(
        index_at(0, of_tile, STEP), index_at(of_tile.steps - 1, of_tile, STEP) + 1, CHUNK * STEP
    ):
        tile = (chunk - of_tile.origin) // STEP + tl.arange(0, CHUNK)
        streamed = of_tile.origin + tile[None, :] * STEP
        key_start = own if AS_KEYS else streamed
        key_end = tl.minimum(key_start + STEP, length)
        meets, whole = False, ~has_rows
        for index in tl.static_range(RANGES):
            if AS_KEYS:
                kept_ptr, kept = (
                    bounds_ptr + ((q_start + streamed) * RANGES + index) * BOUNDS,
                    streamed < length,
                )
                hull_start, hull_end = tl.load(kept_ptr, kept, other=0), tl.load(kept_ptr + 1, kept, other=0)
                core_start, core_end = (
                    tl.load(kept_ptr + 2, kept, other=0),
                    tl.load(kept_ptr + 3, kept, other=0),
                )
            else:
                hull_start, hull_end, core_start, core_end = own_bounds[index]
            meets |= (hull_start < key_end) & (hull_end > key_start)
            whole |= (core_start <= key_start) & (core_end >= key_end)
        scheduled = steps_before(streamed + STEP, of_group, STEP) > steps_before(streamed, of_group, STEP)
        needed = has_rows & scheduled & meets

        by_any = tl.max(needed.to(tl.int32), 0)
        unlisted = count + tl.cumsum(by_any, 0) - by_any >= LISTED
        visited = by_any | unlisted.to(tl.int32)
        step = count + tl.cumsum(visited, 0) - 1
        listing = (tile << MOST_GROUPS) + tl.sum(whole.to(tl.int32) << group, 0)
        tl.store(own_ptr + TILES + step, listing, (by_any != 0) & ~unlisted)
        low = tl.minimum(low, tl.where(needed, step[None, :], NEVER))
        high = tl.maximum(high, tl.where(needed, step[None, :] + 1, 0))
        whole_end = tl.minimum(whole_end, tl.where(unlisted[None, :] & ~whole, step[None, :], NEVER))
        count += tl.sum(visited)
    tl.store(own_ptr + STEPS, tl.max(high))
    tl.store(own_ptr + WHOLE_END, tl.min(whole_end))
    tl.store(own_ptr + LOW + group, tl.min(low, 1, keep_dims=True))
    tl.store(own_ptr + HIGH + group, tl.max(high, 1, keep_dims=True))


def range_count(a: Forward) -> int:
    """For each query. It is compiled in, but no part of a call's key."""
    return 0 if a.key_ranges is None else internals.fixed_size(a.key_ranges.shape[1])


def range_constants(a: Forward) -> dict[str, Any]:
    """Without ranges, an attention kernel's arguments for them. As constants they cost a launch nothing."""
    return _NO_LISTS if a.key_ranges is None else {}


class Visits:
    """`fill` gives an attention kernel's arguments. With `as_keys`, it also lists each tile's queries."""

    def __init__(
        self, a: Forward, device: Device, *, block: int, step: int, as_keys: bool, mirrors_keys: bool = False
    ) -> None:
        self._device, self._as_keys = device, as_keys
        self._constants = dict(
            rule_sizes(a),
            BLOCK=block,
            STEP=step,
            CAUSAL=a.causal,
            HAS_TARGETS=a.num_targets is not None,
            MIRRORS_KEYS=mirrors_keys,
            LAST_ROWS=a.cached,
        )
        # A plan of keys does not have the queries' tiles, whose hulls its own lists come from.
        self._query_planner = Planner(a, device, block=block, step=step) if as_keys and a.cached else None
        self._launcher_for = functools.cache(self._launcher)

    def _launcher(self, ranges: int, as_keys: bool) -> Launcher:
        overlap = can_overlap(self._device)
        constants = dict(self._constants, RANGES=ranges, AS_KEYS=as_keys, OVERLAP=overlap)
        return Launcher(attention_visits, self._device, constants=constants, warps=1, starts_early=overlap)

    def _list(
        self, ranges: int, as_keys: bool, plan: Tensor, empty: Empty, **tensors: Tensor | None
    ) -> Tensor:
        launcher = self._launcher_for(ranges, as_keys)
        visits = empty((plan.shape[0], LIST_SIZE.value), torch.int32)
        launcher.launch((plan.shape[0], 1), plan_ptr=plan, visits_ptr=visits, **tensors)
        return visits

    def fill(self, a: Forward, plan: Tensor, empty: Empty) -> dict[str, Any]:
        if a.key_ranges is None:
            return {}
        rows, ranges = a.key_ranges.shape[0], range_count(a)
        packed = empty((rows, ranges), torch.int64)
        bounds = empty((rows, ranges, BOUNDS.value), torch.int32) if self._as_keys else None
        given = dict(key_ranges_ptr=contiguous(a.key_ranges), ranges_ptr=packed, bounds_ptr=bounds)
        of_queries = plan if self._query_planner is None else self._query_planner.plan(a, empty).entries
        lists = dict(
            _NO_LISTS,
            ranges_ptr=packed,
            query_visits_ptr=self._list(ranges, False, of_queries, empty, **given),
        )
        if self._as_keys:
            lists["key_visits_ptr"] = self._list(
                ranges, True, plan, empty, key_ranges_ptr=None, ranges_ptr=None, bounds_ptr=bounds
            )
        return lists
