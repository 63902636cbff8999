"""Which tile of which sequence each attention program owns.

A small kernel works that out from the offsets, so the host never waits for them, and the grid
follows from the tensors' shapes and owes nothing to max_seq_len. It is also the one place where
offsets are read: some of its programs check them, and the others clamp them to lie inside the tensors.

Sequence b's tiles take the slots from `seq_offsets[b] // BLOCK + b` on. That leaves room for them
all, and at most one empty slot a sequence. The padding rows count as one more sequence.

Under a causal mask, context tokens see the whole history. As queries they therefore rotate to the end
of the sequence, at indices from its length on, into a tile that visits every key anyway. They stay in
place where there are key ranges or a bias, which are read by index.

A sequence's keys are any tokens in a paged cache, then its rows of k. Its queries are its last tokens, and
only they make tiles. Indices count from its first token. A tile that is split takes a slot for each part.

Where some tokens are no queries, backward has a second plan, *of keys*, in which every token makes tiles.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....meta.common import Empty
from ....meta.hstu.attention import Forward
from ....meta.hstu.bias import has_bias
from ....meta.hstu.paged import Attend, is_serving
from ...common.offsets import check_sequences, clamp
from ...runtime.device import Device
from ...runtime.launcher import Launcher, at_least, ceil_div
from ...runtime.launcher import clamp as clamp_size
from ...runtime.layout import contiguous
from ...runtime.overlap import can_overlap, let_next_kernel_start, wait_for_last_kernel
from ..tile.mask import rule_sizes
from .checks import capacity, check_divisor, check_paged_sequence, check_queries
from .tiling import Splitting

# A slot's entry. LENGTH is 0 if the slot is empty, and TARGETS is -1 for the padding.
START = tl.constexpr(0)  # the row of k and v at which the sequence's index 0 lies, or would
QUERY_START = tl.constexpr(1)  # and the row of q
LENGTH = tl.constexpr(2)
TARGETS = tl.constexpr(3)
FIRST_KEY = tl.constexpr(4)  # the tile's first index, when it is served as keys
FIRST_QUERY = tl.constexpr(5)  # and as queries; may be negative. In a plan of keys, the sequence's first.
ROTATION = tl.constexpr(6)  # how many context tokens, as queries, come after the last token
# Only where tiles may be split:
PART = tl.constexpr(7)
PARTS = tl.constexpr(8)
# Only with a paged cache:
CACHED = tl.constexpr(9)  # how many of the sequence's tokens are there
TABLE_ROW = tl.constexpr(10)  # where its pages start in the table
FIELDS = tl.constexpr(11)

MOST_WORK = tl.constexpr(2**20)  # tiles with more count as equal
WAYS = tl.constexpr(6)  # into which a step of the search cuts, since it takes a load's latency
RATES = tl.constexpr(16)
COMPARED = tl.constexpr(32)  # sequences at once

_SLOTS_A_PROGRAM = 128
_FEW_SLOTS = 32  # one warp plans these in half the time
_NO_PAGES = dict.fromkeys(
    (
        "cache_lengths_ptr",
        "page_table_ptr",
        "key_ranges_ptr",
        "table_width",
        "page_size",
        "page_count",
        "ranges",
    )
)


@triton.jit
def mirrored(first, length, BLOCK: tl.constexpr):
    """The tile that is as far from the sequence's start as this one is from its end."""
    return (length - 1) // BLOCK * BLOCK - first


@triton.jit
def longest_first(work, slots):
    """Each tile's first place in descending order of work, if it takes that many slots."""
    key = work * work.shape[0] - tl.arange(0, work.shape[0])
    return tl.sum(tl.where(key[None, :] > key[:, None], slots[None, :], 0), 1)


@triton.jit
def parts_for(steps, spare, WAVE: tl.constexpr, WAVE_STEPS: tl.constexpr, FEWEST_STEPS: tl.constexpr):
    """Shares out whole waves of slots, but at most `spare`, so that the longest part is short.

    It tries rates of parts to steps, down to half the even one. That always fits, since a tile that would
    fill less than half a part is not counted.
    """
    total = tl.maximum(tl.sum(steps), 1)
    shared = tl.minimum((1 + total // (WAVE * WAVE_STEPS)) * WAVE, spare)
    rates = shared / total * (1 - tl.arange(1, RATES + 1) / (2 * RATES))
    wanted = steps[None, :] * rates[:, None]
    fits = tl.sum(tl.where(wanted > 0.5, tl.ceil(wanted), 0.0), 1) <= shared
    parts = tl.ceil(steps * tl.max(tl.where(fits, rates, 0.0))).to(tl.int32)
    return tl.maximum(tl.minimum(parts, tl.cdiv(steps, FEWEST_STEPS)), 1)


@triton.jit
def rows_between(start, end, rows):
    """The first of them, and how many there are.

    The kernel loads the offsets itself. Inductor would take them for written if they went to a function whose
    result leads to a store's address.
    """
    return clamp(start, rows), tl.maximum(clamp(end, rows) - clamp(start, rows), 0)


@triton.jit
def slots_of_longer(sequence, rows, offsets_ptr, tokens, batch, BLOCK: tl.constexpr):
    """How many the sequences have that are longer than each of these, or as long and earlier."""
    count = tl.zeros(sequence.shape, tl.int64)
    for first in range(0, batch + 1, COMPARED):
        other = first + tl.arange(0, COMPARED)[None, :]
        end = tl.where(other < batch, tl.load(offsets_ptr + other + 1, other < batch, other=0), tokens)
        its_row, its_rows = rows_between(tl.load(offsets_ptr + other, other <= batch, other=0), end, tokens)
        its_slots = tl.where(other <= batch, (its_row + its_rows) // BLOCK - its_row // BLOCK + 1, 0)
        is_ahead = its_rows + (other < sequence[:, None]) > rows[:, None]
        count += tl.sum(tl.where(is_ahead, its_slots, 0), 1)
    return count


@triton.jit(
    do_not_specialize=[
        "slots",
        "spare",
        "batch",
        "tokens",
        "last_rows",
        "query_rows",
        "context",
        "table_width",
        "page_size",
        "page_count",
        "ranges",
        "window",
        "full",
        "max_seq_len",
        "scaling_seqlen",
    ]
)
def attention_plan(
    offsets_ptr,
    query_offsets_ptr,
    targets_ptr,
    cache_lengths_ptr,
    page_table_ptr,
    key_ranges_ptr,
    plan_ptr,
    taken_ptr,
    slots,
    spare,
    batch,
    tokens,
    last_rows,
    query_rows,
    table_width,
    page_size,
    page_count,
    ranges,
    context,
    window,
    full,
    max_seq_len,
    scaling_seqlen,
    armed,
    ALL_ARE_QUERIES: tl.constexpr,
    OF_KEYS: tl.constexpr,
    BY_SEQUENCE: tl.constexpr,
    WAVE: tl.constexpr,
    WAVE_STEPS: tl.constexpr,
    FEWEST_STEPS: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    SLOTS: tl.constexpr,
):
    """plan[slot] = the entry of one tile of one sequence.

    Each sequence has `last_rows` queries, or its share of `query_rows` by the query offsets. With neither,
    every row of k has one.
    `taken_ptr`, if given, is a work queue's count of tickets taken, which this sets to 0.
    With a WAVE, tiles may be split, and the plan has `spare` more slots. There is then a program for each,
    which writes every tile's part of that number. Otherwise a program plans SLOTS slots.

    The next programs check SLOTS sequences each, and the last ones each a row of the page table.
    """
    let_next_kernel_start(OVERLAP)
    wait_for_last_kernel(OVERLAP)
    checker = tl.program_id(0) - tl.maximum(tl.cdiv(slots, SLOTS), spare)
    if checker >= 0:
        paged_sequence = checker - tl.cdiv(batch + 1, SLOTS)
        if paged_sequence < 0:
            own = checker * SLOTS + tl.arange(0, SLOTS)
            counts = check_sequences(offsets_ptr, targets_ptr, cache_lengths_ptr, own, batch, tokens, armed)
            check_divisor(counts, max_seq_len, scaling_seqlen, armed)
            check_queries(counts, query_offsets_ptr, last_rows, own, batch, query_rows, armed)
        elif page_table_ptr is not None:
            check_paged_sequence(
                paged_sequence,
                offsets_ptr,
                targets_ptr,
                cache_lengths_ptr,
                page_table_ptr,
                key_ranges_ptr,
                tokens,
                table_width,
                page_size,
                page_count,
                ranges,
                context,
                window,
                full,
                armed,
            )
        return

    program, part = tl.where(spare > 0, 0, tl.program_id(0)), tl.where(spare > 0, tl.program_id(0), 0)
    first_slot = slots - (program + 1) * SLOTS  # program 0 has the last slots
    slot = first_slot + tl.arange(0, SLOTS)
    if OF_KEYS or last_rows is None:
        if OF_KEYS or query_offsets_ptr is None:
            tiled_ptr, tiled_rows = offsets_ptr, tokens
        else:
            tiled_ptr, tiled_rows = query_offsets_ptr, query_rows
        sequence = tl.zeros((SLOTS,), tl.int32)
        span = tl.cast(batch + 1, tl.int32)
        while span > 1:  # search for the last sequence that starts at or before the slot
            span, low = tl.cdiv(span, WAYS), sequence
            for way in tl.static_range(1, WAYS):
                probe = low + way * span
                first_row = clamp(tl.load(tiled_ptr + probe, probe <= batch, other=0), tiled_rows)
                sequence = tl.where((probe <= batch) & (first_row // BLOCK + probe <= slot), probe, sequence)
    else:
        sequence = tl.maximum(slot, 0) // tl.cdiv(last_rows, BLOCK)
    real = sequence < batch

    # Its keys: any that are cached, then its rows of k.
    end = tl.where(real, tl.load(offsets_ptr + sequence + 1, real, other=0), tokens)
    key_row, rows = rows_between(tl.load(offsets_ptr + sequence), end, tokens)
    cached = 0
    if cache_lengths_ptr is not None:
        cached = clamp(tl.load(cache_lengths_ptr + sequence, real, other=0), capacity(table_width, page_size))
    length = cached + rows
    targets = 0 if targets_ptr is None else clamp(tl.load(targets_ptr + sequence, real, other=0), rows)

    # Its queries, which are its last tokens. Those of the padding have nothing to do with its keys.
    if query_offsets_ptr is not None:
        end = tl.where(real, tl.load(query_offsets_ptr + sequence + 1, real, other=0), query_rows)
        query_row, queries = rows_between(tl.load(query_offsets_ptr + sequence), end, query_rows)
        length = length if OF_KEYS else tl.where(real, length, queries)
    elif last_rows is not None:
        query_row, queries = sequence.to(tl.int64) * last_rows, last_rows
    else:
        query_row, queries = key_row, rows
    queries = tl.minimum(queries, length)
    earlier = length - queries

    # Which of its tiles this slot has.
    tiles = tl.cdiv(rows if OF_KEYS else queries, BLOCK)
    if OF_KEYS or last_rows is None:
        tile = slot - sequence - (key_row if OF_KEYS else query_row) // BLOCK
    else:
        tile = slot % tl.cdiv(last_rows, BLOCK)
    rotation = tl.zeros((SLOTS,), tl.int64)
    if OF_KEYS:
        first_key, first_query = (tiles - 1 - tile) * BLOCK, tl.where(real, earlier, 0)
    elif ALL_ARE_QUERIES:
        if context is not None:
            rotation = tl.where(rows - targets >= context, rotation + context, 0)
        first_key = (tiles - 1 - tile) * BLOCK
        # Shifted so that the part-empty tile is the sequence's first, whose queries see the fewest keys.
        first_query = first_key + tl.minimum(tl.cdiv(rows + rotation, STEP) * STEP - tiles * BLOCK, rotation)
    else:
        first_key = earlier + tile * BLOCK
        first_query = first_key
    length = tl.where((tile >= 0) & (tile < tiles), length, 0)

    # The last tiles to start are the shortest, so that no SM is left working alone.
    place, parts = slot, tl.full((SLOTS,), 1, tl.int32)
    if program == 0:
        keys = tl.minimum((first_key if OF_KEYS else first_query) + BLOCK, length)
        if window is not None and full is None:
            keys = tl.minimum(keys, window + BLOCK)
        steps = tl.where(real & (slot >= 0), clamp(tl.cdiv(keys, STEP), MOST_WORK), 0).to(tl.int32)
        if WAVE is not None:
            parts = parts_for(steps, tl.cast(spare, tl.int32), WAVE, WAVE_STEPS, FEWEST_STEPS)
            unused = tl.sum(parts - 1) + part
            tl.store(plan_ptr + (tl.cast(slots, tl.int64) + unused) * FIELDS + LENGTH, 0, unused < spare)
        place = first_slot + longest_first(tl.where(slot < 0, MOST_WORK, steps), parts) + part
        if taken_ptr is not None:
            tl.store(taken_ptr, 0)
    if BY_SEQUENCE:
        place = clamp(slots_of_longer(sequence, rows, offsets_ptr, tokens, batch, BLOCK) + tile, slots - 1)
    entry, used = plan_ptr + place.to(tl.int64) * FIELDS, (slot >= 0) & (part < parts)
    tl.store(entry + START, key_row - cached, used)
    tl.store(entry + QUERY_START, query_row - earlier, used)
    tl.store(entry + LENGTH, length, used)
    tl.store(entry + TARGETS, tl.where(real, targets, -1), used)
    tl.store(entry + FIRST_KEY, first_key, used)
    tl.store(entry + FIRST_QUERY, first_query, used)
    tl.store(entry + ROTATION, rotation, used)
    if WAVE is not None:
        tl.store(entry + PART, part, used)
        tl.store(entry + PARTS, parts, used)
    if cache_lengths_ptr is not None:
        tl.store(entry + CACHED, cached, used)
        tl.store(entry + TABLE_ROW, sequence.to(tl.int64) * table_width, used)


class Plan(NamedTuple):
    entries: Tensor
    split_slots: int  # the parts of split tiles lie within so many first slots


class Planner:
    def __init__(
        self,
        a: Forward,
        device: Device,
        *,
        block: int,
        step: int,
        as_keys: bool = False,
        by_sequence: bool = False,
        splitting: Splitting | None = None,
    ) -> None:
        """With `as_keys`, its tiles must also serve as keys.

        `by_sequence` keeps each sequence's slots together and in order, and puts the longest sequences first.
        """
        self._block, self._splitting, self._of_keys = block, splitting, as_keys and a.cached
        self.most_parts = splitting.waves * splitting.wave if splitting else 0
        sizes, is_paged = rule_sizes(a), isinstance(a, Attend)
        rotates = a.causal and a.key_ranges is None and not has_bias(a) and not is_serving(a)
        constants: dict[str, Any] = dict(
            context=sizes["context"] if rotates or is_paged else None,
            window=sizes["window"] if splitting else None,
            full=sizes["full"] if splitting else None,
            ALL_ARE_QUERIES=not is_serving(a),
            OF_KEYS=self._of_keys,
            BY_SEQUENCE=by_sequence,
            WAVE=splitting and splitting.wave,
            WAVE_STEPS=splitting and splitting.wave_keys // step,
            FEWEST_STEPS=splitting and ceil_div(splitting.fewest_keys, step),
            OVERLAP=can_overlap(device),
            BLOCK=block,
            STEP=step,
        )
        constants |= {} if is_paged else _NO_PAGES
        constants |= dict(query_offsets_ptr=None, query_rows=None) if a.query_offsets is None else {}
        self._launchers = {
            slots: Launcher(
                attention_plan,
                device,
                constants=dict(constants, SLOTS=slots),
                warps=slots // 32,
                starts_early=constants["OVERLAP"],
                asserts=True,
            )
            for slots in (_FEW_SLOTS, _SLOTS_A_PROGRAM)
        }
        # A server should not stall for the second of them when its batches first grow or shrink.
        self._to_compile = list(self._launchers.values()) if splitting and not device.traced else []

    def slots(self, a: Forward) -> int:
        """Where offsets say whose each row is, and no tile is split."""
        return (a.k if self._of_keys else a.q).shape[0] // self._block + a.seq_offsets.shape[0]

    def _spare_slots(self, slots: int, has_padding: bool) -> int:
        """A wave at most for each tile, since idle slots take time too. A symbol gets no guard.

        There are none if one program cannot see all the slots, which then fill the GPU as they are.
        """
        if self._splitting is None:
            return 0
        waves = clamp_size(slots - int(has_padding), 0, self._splitting.waves)
        return self._splitting.wave * waves * clamp_size(_SLOTS_A_PROGRAM + 1 - slots, 0, 1)

    def plan(self, a: Forward, empty: Empty, taken: Tensor | None = None) -> Plan:
        tokens, batch = a.k.shape[0], a.seq_offsets.shape[0] - 1
        is_even = a.cached and a.query_offsets is None
        last_rows: Any = a.q.shape[0] // torch.sym_max(batch, 1) if is_even else None
        has_padding = self._of_keys or not is_even
        slots = self.slots(a) if has_padding else batch * ceil_div(last_rows, self._block)
        spare = self._spare_slots(slots, has_padding)
        plan = empty((slots + spare, FIELDS.value), torch.int64)
        arguments = dict(
            offsets_ptr=contiguous(a.seq_offsets),
            targets_ptr=contiguous(a.num_targets),
            plan_ptr=plan,
            taken_ptr=taken,
            slots=slots,
            spare=spare,
            batch=batch,
            tokens=tokens,
            last_rows=last_rows,
            max_seq_len=a.max_seq_len,
            scaling_seqlen=a.scaling_seqlen,
        )
        if a.query_offsets is not None:
            arguments.update(query_offsets_ptr=contiguous(a.query_offsets), query_rows=a.q.shape[0])
        if isinstance(a, Attend):
            arguments.update(
                cache_lengths_ptr=contiguous(a.cache_lengths),
                page_table_ptr=contiguous(a.page_table),
                key_ranges_ptr=contiguous(a.key_ranges),
                table_width=a.page_table.shape[1],
                page_size=a.k_cache.shape[1],
                page_count=a.k_cache.shape[0],
                ranges=None if a.key_ranges is None else a.key_ranges.shape[1],
            )
        while self._to_compile:
            self._to_compile.pop().compile(**arguments)
        are_few = self.most_parts and type(slots) is int and slots <= _FEW_SLOTS
        each = _FEW_SLOTS if are_few else _SLOTS_A_PROGRAM
        checkers = ceil_div(batch + 1, each) + (batch if isinstance(a, Attend) else 0)
        self._launchers[each].launch((at_least(ceil_div(slots, each), spare) + checkers, 1), **arguments)
        return Plan(plan, spare)
