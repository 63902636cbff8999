"""Which tile of which sequence each attention program owns.

A small kernel works that out from the offsets, so the host never waits for them, and the grid
follows from the tensors' shapes and owes nothing to max_seq_len. It is also the one place where
offsets are read, and clamped to lie inside the tensors.

Sequence b's tiles take the slots from `seq_offsets[b] // BLOCK + b` on. That leaves room for them
all, and at most one empty slot a sequence. The padding rows count as one more sequence.

Under a causal mask, context tokens see the whole history. As queries they therefore rotate to the end
of the sequence, at indices from its length on, into a tile that visits every key anyway. They stay in
place where there are key ranges or a bias, which are read by index.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...meta.common import Empty
from ...meta.hstu.attention import Forward
from ...meta.hstu.bias import has_bias
from ..runtime.device import Device
from ..runtime.launcher import Launcher, ceil_div
from ..runtime.layout import contiguous
from .mask import rule_sizes

# A slot's entry. LENGTH is 0 if the slot is empty, and TARGETS is -1 for the padding.
START = tl.constexpr(0)  # the sequence's first row of k and v
QUERY_START = tl.constexpr(1)  # the row of q at which its index 0 would lie
LENGTH = tl.constexpr(2)
TARGETS = tl.constexpr(3)
FIRST_KEY = tl.constexpr(4)  # the tile's first index, when it is served as keys
FIRST_QUERY = tl.constexpr(5)  # and as queries; may be negative
ROTATION = tl.constexpr(6)  # how many context tokens, as queries, come after the last token
FIELDS = tl.constexpr(7)

_SLOTS_A_PROGRAM = 128


@triton.jit
def clamp(values, most):
    return tl.minimum(tl.maximum(values.to(tl.int64), 0), most)


@triton.jit
def mirrored(first, length, BLOCK: tl.constexpr):
    """The tile that is as far from the sequence's start as this one is from its end."""
    return (length - 1) // BLOCK * BLOCK - first


@triton.jit
def longest_first(work):
    """Each element's place in descending order."""
    index = tl.arange(0, work.shape[0])
    key = tl.minimum(work, 1 << 22).to(tl.int32) * work.shape[0] - index
    return tl.sum((key[None, :] > key[:, None]).to(tl.int32), 1)


@triton.jit(do_not_specialize=["slots", "batch", "tokens", "delta", "context"])
def attention_plan(
    offsets_ptr,
    targets_ptr,
    plan_ptr,
    taken_ptr,
    slots,
    batch,
    tokens,
    delta,
    context,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    SLOTS: tl.constexpr,
):
    """plan[slot] = the entry of one tile of one sequence.

    `delta` is the number of queries in each sequence if the rest are cached, else None.
    `taken_ptr`, if given, is a work queue's count of tickets taken, which this sets to 0.
    """
    first_slot = slots - (tl.program_id(0) + 1) * SLOTS  # program 0 has the last slots
    slot = first_slot + tl.arange(0, SLOTS)
    if delta is None:
        sequence = tl.zeros((SLOTS,), tl.int32)
        span = tl.cast(batch + 1, tl.int32)
        while span > 1:  # binary search for the last sequence that starts at or before the slot
            middle = sequence + span // 2
            reached = clamp(tl.load(offsets_ptr + middle), tokens) // BLOCK + middle <= slot
            sequence = tl.where(reached, middle, sequence)
            span -= span // 2
    else:
        sequence = tl.maximum(slot, 0) // tl.cdiv(delta, BLOCK)
    real = sequence < batch
    start = clamp(tl.load(offsets_ptr + sequence), tokens)
    end = tl.where(real, clamp(tl.load(offsets_ptr + sequence + 1, real, other=0), tokens), tokens)
    length = tl.maximum(end - start, 0)
    targets = 0 if targets_ptr is None else clamp(tl.load(targets_ptr + sequence, real, other=0), length)

    rotation = tl.zeros((SLOTS,), tl.int64)
    if delta is None:
        if context is not None:
            rotation = tl.where(length - targets >= context, rotation + context, 0)
        tiles, tile = tl.cdiv(length, BLOCK), slot - sequence - start // BLOCK
        query_start, first_key = start, (tiles - 1 - tile) * BLOCK
        # Shifted so that the part-empty tile is the sequence's first, whose queries see the fewest keys.
        first_query = first_key + tl.minimum(
            tl.cdiv(length + rotation, STEP) * STEP - tiles * BLOCK, rotation
        )
        length = tl.where((tile >= 0) & (tile < tiles), length, 0)
    else:
        query_start = (sequence + 1).to(tl.int64) * delta - length
        first_key = length - delta + slot % tl.cdiv(delta, BLOCK) * BLOCK
        first_query = first_key

    # The last tiles to start are the shortest, so that no SM is left working alone.
    place = slot
    if tl.program_id(0) == 0:
        work = tl.where(slot < 0, (1 << 22), tl.where(real & (length > 0), tl.maximum(first_key, 0), 0))
        place = first_slot + longest_first(work)
        if taken_ptr is not None:
            tl.store(taken_ptr, 0)
    entry, used = plan_ptr + place.to(tl.int64) * FIELDS, slot >= 0
    tl.store(entry + START, start, used)
    tl.store(entry + QUERY_START, query_start, used)
    tl.store(entry + LENGTH, length, used)
    tl.store(entry + TARGETS, tl.where(real, targets, -1), used)
    tl.store(entry + FIRST_KEY, first_key, used)
    tl.store(entry + FIRST_QUERY, first_query, used)
    tl.store(entry + ROTATION, rotation, used)


class Planner:
    def __init__(self, a: Forward, device: Device, *, block: int, step: int) -> None:
        self._block = block
        rotates = a.causal and a.key_ranges is None and not has_bias(a)
        context = rule_sizes(a)["context"] if rotates else None
        constants = dict(context=context, BLOCK=block, STEP=step, SLOTS=_SLOTS_A_PROGRAM)
        self._launcher = Launcher(attention_plan, device, constants=constants, warps=4)

    def slots(self, a: Forward) -> int:
        """Without cached queries."""
        return a.k.shape[0] // self._block + a.seq_offsets.shape[0]

    def plan(self, a: Forward, empty: Empty, taken: Tensor | None = None) -> Tensor:
        tokens, batch = a.k.shape[0], a.seq_offsets.shape[0] - 1
        delta: Any = a.q.shape[0] // torch.sym_max(batch, 1) if a.cached else None
        slots = self.slots(a) if delta is None else batch * ceil_div(delta, self._block)
        plan = empty((slots, FIELDS.value), torch.int64)
        self._launcher.launch(
            (ceil_div(slots, _SLOTS_A_PROGRAM), 1),
            offsets_ptr=contiguous(a.seq_offsets),
            targets_ptr=None if a.num_targets is None else contiguous(a.num_targets),
            plan_ptr=plan,
            taken_ptr=taken,
            slots=slots,
            batch=batch,
            tokens=tokens,
            delta=delta,
        )
        return plan
