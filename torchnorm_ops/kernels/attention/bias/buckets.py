"""Finding the bucket of a difference of times: in a table of cells or, failing that, by a search."""

import triton
import triton.language as tl

# A difference of times falls in the cell that its leading bits name, as a float32: its sign, its exponent
# and three more. So a cell is at most an eighth of an octave wide, and seldom has two boundaries.
CELL_SHIFT = tl.constexpr(20)
CELLS = tl.constexpr(4096)
# A cell is two int64: an edge, and what a difference gets below it and from it on. One table of cells gives
# the bias, and a second the bucket. A last word says whether some cell has several boundaries. If so, a
# slower search takes the cells' place.
BIASES, BUCKETS, CROWDED = tl.constexpr(0), tl.constexpr(2 * CELLS.value), tl.constexpr(4 * CELLS.value)


@triton.jit
def cell_of(difference):
    return (difference.to(tl.float32).to(tl.uint32, bitcast=True) >> CELL_SHIFT).to(tl.int32)


@triton.jit
def from_cells(cells_ptr, difference, PTX: tl.constexpr):
    """The 32 bits that the table has for each difference."""
    if PTX:
        bits = tl.inline_asm_elementwise(
            """{ .reg .b64 address, edge; .reg .b32 low, high, below, above; .reg .pred reached;
            mad.wide.u32 address, $2, 16, $1;
            ld.global.nc.v4.b32 {low, high, below, above}, [address];
            mov.b64 edge, {low, high};
            setp.ge.s64 reached, $3, edge;
            selp.b32 $0, above, below, reached; }""",
            "=r,l,r,l",
            [cells_ptr.to(tl.int64), cell_of(difference), difference],
            tl.int32,
            is_pure=True,
            pack=1,
        )
    else:
        pointers = cells_ptr + 2 * cell_of(difference)
        sides = tl.load(pointers + 1)
        bits = tl.where(difference >= tl.load(pointers), sides >> 32, sides).to(tl.int32)
    return bits


@triton.jit
def time_at(times_ptr, index, length, PTX: tl.constexpr):
    """An index outside the sequence reads its nearest token's."""
    index = tl.maximum(tl.minimum(index, length - 1), 0)
    if PTX:  # Triton would pipeline its own load, with a copy for each thread
        times = tl.inline_asm_elementwise(
            "{ .reg .b64 address; mad.wide.u32 address, $2, 8, $1; ld.global.nc.b64 $0, [address]; }",
            "=l,l,r",
            [times_ptr.to(tl.int64), index],
            tl.int64,
            is_pure=True,
            pack=1,
        )
    else:
        times = tl.load(times_ptr + index)
    return times


@triton.jit
def time_difference(bias, i, j, length, PTX: tl.constexpr, key_times=None):
    """The keys' times are given where they come from a paged cache."""
    query_times = time_at(bias.query_times_ptr + bias.query_start, i, length, PTX)
    if key_times is None:
        difference = query_times - time_at(bias.key_times_ptr + bias.key_start, j, length, PTX)
    else:
        difference = query_times - key_times
    return difference


@triton.jit
def bisect(bias, difference, PTX: tl.constexpr):
    """Each difference's bucket. There must be a boundary."""
    gap = tl.abs(tl.maximum(difference, 1 - 2**63))  # the least int64 has no opposite
    if PTX:  # an element at a time, or this rare path would set the whole kernel's need for registers
        bucket = tl.inline_asm_elementwise(
            """{ .reg .b32 bucket, span, half, middle; .reg .b64 address, boundary; .reg .pred yes;
            mov.b32 bucket, 0;
            mov.b32 span, $2;
            halve:
            shr.u32 half, span, 1;
            add.u32 middle, bucket, half;
            mad.wide.u32 address, middle, 8, $1;
            ld.global.nc.b64 boundary, [address + -8];
            setp.le.s64 yes, boundary, $3;
            selp.b32 bucket, middle, bucket, yes;
            sub.u32 span, span, half;
            setp.gt.u32 yes, span, 1;
            @yes bra.uni halve;
            mov.b32 $0, bucket; }""",
            "=r,l,r,l",
            [bias.boundaries_ptr.to(tl.int64), bias.count + 1, gap],
            tl.int32,
            is_pure=True,
            pack=1,
        )
    else:
        bucket, span = tl.zeros(gap.shape, tl.int32), bias.count + 1
        while span > 1:
            middle = bucket + span // 2
            bucket = tl.where(tl.load(bias.boundaries_ptr + (middle - 1)) <= gap, middle, bucket)
            span -= span // 2
    return bucket


@triton.constexpr_function
def lookups(time_ptr):
    """A kernel has one loop for the cells and one for the search, since a branch inside would slow it."""
    return 1 if time_ptr is None else 2


@triton.jit
def steps_with(SEARCH: tl.constexpr, steps, cells_ptr):
    """All the steps for the loop that suits the boundaries, and none for the other."""
    return steps if cells_ptr is None else tl.where(tl.load(cells_ptr + CROWDED) == SEARCH, steps, 0)


@triton.jit
def time_bucket(bias, i, j, length, SEARCH: tl.constexpr, PTX: tl.constexpr):
    difference = time_difference(bias, i, j, length, PTX)
    return bisect(bias, difference, PTX) if SEARCH else from_cells(bias.cells_ptr + BUCKETS, difference, PTX)
