"""Adding a tile of values to a table's gradient, in a fixed order.

Each program has its own copy of the table. The atomics only save it waiting for a load: no two elements of
one have the same address, and the caller puts a barrier between tiles.
"""

import triton
import triton.language as tl


@triton.jit
def clear(table_ptr, size):
    for first in range(0, size, 512):
        entry = first + tl.arange(0, 512)
        tl.store(table_ptr + entry, 0.0, entry < size)


@triton.jit
def add_run(table_ptr, last, sums, first):
    """Adds a vector to the entries from `first` on, which are clamped to the table."""
    entry = first + tl.arange(0, sums.shape[0])
    tl.atomic_add(table_ptr + entry, sums, (entry > 0) & (entry < last), sem="relaxed")
    if first <= 0:
        tl.atomic_add(table_ptr, tl.sum(tl.where(entry <= 0, sums, 0.0)), sem="relaxed")
    if first + sums.shape[0] > last:
        beyond = entry >= tl.maximum(last, 1)
        tl.atomic_add(table_ptr + last, tl.sum(tl.where(beyond, sums, 0.0)), sem="relaxed")


@triton.jit
def add_by_diagonal(table_ptr, last, values, corner_entry, zero):
    """For a square tile whose entries rise along a row and fall along a column.

    A zero that the compiler cannot foresee stops it keeping the indices in registers from tile to tile.
    """
    SIDE: tl.constexpr = values.shape[0]
    source = (zero + tl.arange(0, SIDE))[:, None] + tl.arange(0, SIDE)[None, :]
    # A column then has one diagonal from above the main one, and one from below.
    sheared = tl.gather(values, source & (SIDE - 1), 1)
    add_run(table_ptr, last, tl.sum(tl.where(source < SIDE, sheared, 0.0), 0), corner_entry)
    add_run(table_ptr, last, tl.sum(tl.where(source < SIDE, 0.0, sheared), 0), corner_entry - SIDE)


@triton.jit
def add_by_entry(table_ptr, values, entries):
    """Takes a pass over the tile for each entry from the least to the greatest."""
    for entry in range(tl.min(entries), tl.max(entries) + 1):
        tl.atomic_add(table_ptr + entry, tl.sum(tl.where(entries == entry, values, 0.0)), sem="relaxed")


@triton.jit
def add_by_thread(sums_ptr, values, entries, THREADS: tl.constexpr):
    """Each thread adds its elements, one after another, to its own column of `[entries, THREADS]` sums.

    That takes one pass, but only PTX can tell the threads apart. No two of them may hold the same element.
    """
    tl.inline_asm_elementwise(
        """{ .reg .b32 place; .reg .b64 address;
        mov.u32 place, %tid.x;
        mad.wide.u32 address, place, 4, $1;
        mad.wide.u32 address, $2, $3, address;
        red.relaxed.gpu.global.add.f32 [address], $4;
        mov.b32 $0, 0; }""",
        "=r,l,r,r,f",
        [sums_ptr.to(tl.int64), entries, tl.cast(4 * THREADS, tl.int32), values],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def add_up_threads(table_ptr, sums_ptr, size, THREADS: tl.constexpr):
    for first in range(0, size, 32):
        entry = first + tl.arange(0, 32)[:, None]
        pointers = sums_ptr + entry * THREADS + tl.arange(0, THREADS)[None, :]
        sums = tl.load(pointers, entry < size, other=0.0, cache_modifier=".cg")
        tl.store(table_ptr + entry, tl.sum(sums, 1, keep_dims=True), entry < size)
