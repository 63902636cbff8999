"""Searching the offsets of a jagged batch, and checking them by the rules of `reference/sequences.py`."""

import triton
import triton.language as tl

from ..runtime.assertions import assert_all


@triton.jit
def clamp(values, most):
    return tl.minimum(tl.maximum(values.to(tl.int64), 0), most)


@triton.jit
def last_up_to(values, count, sorted_ptr, addend_ptr=None, step=0):
    """For each value, the last of `count` sorted entries that is at most the value, or else the first.

    Entry i is sorted[i] + addend[i] + i·step. The first is never read.
    """
    found, span = tl.zeros(values.shape, tl.int32), tl.cast(count, tl.int32)
    if count > 1:  # Triton 3.6 crashes on this loop if Inductor has compiled in a count of 1
        while span > 1:
            middle = found + span // 2
            entry = middle.to(tl.int64) * step
            if sorted_ptr is not None:
                entry += tl.load(sorted_ptr + middle)
            if addend_ptr is not None:
                entry += tl.load(addend_ptr + middle)
            found = tl.where(entry <= values, middle, found)
            span -= span // 2
    return found


@triton.jit
def bounds_of(offsets_ptr, sequence, batch):
    """Where each sequence starts and ends. Past the batch, both are 0 if the offsets start at 0."""
    start = tl.load(offsets_ptr + sequence, (sequence < batch) | (sequence == 0), other=0)
    return start, tl.load(offsets_ptr + sequence + 1, sequence < batch, other=0)


@triton.jit
def check_bounds(start, end, sequence, batch, rows, armed, NAME: tl.constexpr):
    assert_all((sequence != 0) | (start == 0), armed, NAME + " must start at 0")
    assert_all((sequence != batch - 1) | (end <= rows), armed, NAME + " must end within the rows")
    assert_all(start <= end, armed, NAME + " must not decrease")


@triton.jit
def check_sequences(offsets_ptr, targets_ptr, cache_lengths_ptr, sequence, batch, tokens, armed):
    """Returns the sequences' numbers of rows. One past the batch has none."""
    real = sequence < batch
    start, end = bounds_of(offsets_ptr, sequence, batch)
    targets = None if targets_ptr is None else tl.load(targets_ptr + sequence, real, other=0)
    cached = None if cache_lengths_ptr is None else tl.load(cache_lengths_ptr + sequence, real, other=0)
    check_bounds(start, end, sequence, batch, tokens, armed, "seq_offsets")
    if targets is not None:
        assert_all(targets >= 0, armed, "num_targets must be at least 0")
    if cached is not None:
        assert_all(cached >= 0, armed, "cache_lengths must be at least 0")
    return end - start
