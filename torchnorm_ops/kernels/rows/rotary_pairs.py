"""A row of heads, held so that the two columns that rotate together are neighbours in one thread's registers.

A tile's columns are the rotated pairs of all the row's heads, then the columns that do not rotate. An
interleaved row is loaded in that order. Otherwise each side of the pairs has a load of its own, and the two
are zipped. No value has to cross between threads.
"""

import triton
import triton.language as tl

from ..common.tile import tile_columns, widen


@triton.constexpr_function
def side_type():
    """Where values are in memory: their head, and their column in it."""
    from collections import namedtuple

    return namedtuple("Side", "head column in_row rotates")


@triton.constexpr_function
def whole_vectors(*counts):
    """The longest vector that divides them all."""
    import math

    return math.gcd(*counts)


@triton.jit
def side_of_pairs(
    first,
    RIGHT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD: tl.constexpr,
    ROTATED: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """The even columns of the tile that starts there, or the odd ones if RIGHT, or all if INTERLEAVED.

    `first` may differ from row to row.
    """
    SIDES: tl.constexpr = 1 if INTERLEAVED else 2
    SIDE: tl.constexpr = 1 if RIGHT and not INTERLEAVED else 0
    RUN: tl.constexpr = ROTATED // SIDES  # of rotated columns, in a head
    RUNS: tl.constexpr = WIDTH // HEAD * RUN
    COUNT: tl.constexpr = (WIDTH + SIDES - 1 - SIDE) // SIDES
    SKIPPED: tl.constexpr = SIDE * ((WIDTH + 1) // 2 - RUNS)  # unrotated columns that the left side takes
    VECTOR: tl.constexpr = whole_vectors(8, BLOCK // SIDES, RUN, HEAD - ROTATED, COUNT, SKIPPED)
    index = tile_columns(first // SIDES, ROWS, BLOCK // SIDES)
    if ROTATED == HEAD:
        rotates = tl.full(index.shape, True, tl.int1)
    else:
        rotates = tl.max_constancy(index < RUNS, (1, VECTOR))
    # The other branch's divisor may be 0.
    head, column = index // max(RUN, 1), SIDE * RUN + index % max(RUN, 1)
    if ROTATED < HEAD:
        rest = index - RUNS + SKIPPED
        head = tl.where(rotates, head, rest // (HEAD - ROTATED))
        column = tl.where(rotates, column, ROTATED + rest % (HEAD - ROTATED))
    head = tl.zeros(index.shape, tl.int32) if WIDTH == HEAD else tl.max_constancy(head, (1, VECTOR))
    column = tl.max_contiguous(tl.multiple_of(column, (1, VECTOR)), (1, VECTOR))
    return side_type()(head=head, column=column, in_row=index < COUNT, rotates=rotates)


@triton.jit
def side_of_half_tables(
    first,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD: tl.constexpr,
    ROTATED: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """One column for each of the tile's pairs, in vectors of as many pairs as a thread loads at once."""
    side = side_of_pairs(first, False, False, ROWS, BLOCK, HEAD, ROTATED, WIDTH)
    VECTOR: tl.constexpr = whole_vectors(4 if INTERLEAVED else 8, BLOCK // 2, ROTATED // 2)
    # The compiler would drop a hint on a column that it can simplify.
    column = tl.max_contiguous(side.column.to(tl.int64), (1, VECTOR))
    return side_type()(head=side.head, column=column, in_row=side.in_row, rotates=side.rotates)


@triton.jit
def load_side(pointer, head_stride, row_mask, side):
    """Without a head stride it is a table, which all heads share, and which later rows read again."""
    if head_stride is None:
        values = tl.load(
            pointer + side.column, row_mask & side.in_row & side.rotates, 0.0, eviction_policy="evict_last"
        )
    else:
        values = tl.load(
            pointer + side.head.to(tl.int64) * head_stride + side.column, row_mask & side.in_row, 0.0
        )
    return widen(values)


@triton.jit
def load_pairs(pointer, head_stride, row_mask, left, right, INTERLEAVED: tl.constexpr):
    """`pointer` is to each row's first head."""
    values = load_side(pointer, head_stride, row_mask, left)
    if not INTERLEAVED:
        values = tl.interleave(values, load_side(pointer, head_stride, row_mask, right))
    return values


@triton.jit
def load_and_repeat(pointer, row_mask, COUNT: tl.constexpr, COLUMNS: tl.constexpr):
    """The first COUNT values of each row, over and over."""
    ROWS: tl.constexpr = pointer.shape[0]
    column = tl.arange(0, COUNT)
    values = tl.load(pointer[:, :, None] + column, row_mask[:, :, None], 0.0, eviction_policy="evict_last")
    return values.to(tl.float32).broadcast_to(ROWS, COLUMNS // COUNT, COUNT).reshape(ROWS, COLUMNS)


@triton.jit
def load_table(pointer, row_mask, left, right, half, INTERLEAVED: tl.constexpr, PERIOD: tl.constexpr = None):
    """A half table comes with its side. If it repeats every PERIOD columns, each value is loaded once."""
    COLUMNS: tl.constexpr = left.column.shape[1]
    if half is not None:
        if PERIOD is None:
            by_pair = load_side(pointer, None, row_mask, half)
        else:
            by_pair = load_and_repeat(pointer, row_mask, PERIOD // 2, half.column.shape[1])
        values = tl.interleave(by_pair, by_pair)
    elif PERIOD is None:
        values = load_pairs(pointer, None, row_mask, left, right, INTERLEAVED)
    elif INTERLEAVED:
        values = load_and_repeat(pointer, row_mask, PERIOD, COLUMNS)
    else:
        values = tl.interleave(
            load_and_repeat(pointer, row_mask, PERIOD // 2, COLUMNS),
            load_and_repeat(pointer + PERIOD // 2, row_mask, PERIOD // 2, COLUMNS),
        )
    return values


@triton.jit
def load_head_weight(
    weight_ptr,
    weight_offset,
    row,
    left,
    right,
    INTERLEAVED: tl.constexpr,
    WEIGHT_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """WEIGHT_HEADS is 1 if all heads share it."""
    if weight_ptr is None:
        weight = 1.0
    else:
        first_head = (row * (WIDTH // HEAD) % WEIGHT_HEADS).to(tl.int32)
        weight = load_pairs(
            weight_ptr + first_head * HEAD, HEAD if WEIGHT_HEADS > 1 else 0, True, left, right, INTERLEAVED
        )
        if weight_offset is not None:
            weight += tl.cast(weight_offset, tl.float32)
    return weight


@triton.jit
def split_pairs(values):
    return values.reshape(values.shape[0], values.shape[1] // 2, 2).split()


@triton.jit
def store_side(pointer, row_mask, side, values, HEAD: tl.constexpr):
    tl.store(
        pointer + side.head * HEAD + side.column, values.to(pointer.dtype.element_ty), row_mask & side.in_row
    )


@triton.jit
def store_pairs(
    pointer,
    row,
    row_mask,
    left,
    right,
    values,
    INTERLEAVED: tl.constexpr,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """To a contiguous matrix, if there is one."""
    if pointer is not None:
        if INTERLEAVED:
            store_side(pointer + row * WIDTH, row_mask, left, values, HEAD)
        else:
            left_values, right_values = split_pairs(values)
            store_side(pointer + row * WIDTH, row_mask, left, left_values, HEAD)
            store_side(pointer + row * WIDTH, row_mask, right, right_values, HEAD)


@triton.jit
def quarter_turn(values):
    """Each pair (a, b) becomes (−b, a)."""
    left, right = split_pairs(values)
    return tl.interleave(-right, left)


@triton.jit
def rotate(z, cos, sin, TRANSPOSED: tl.constexpr):
    """The transposed rotation gives the gradient. It is no inverse, since the tables may hold anything."""
    return z * cos - quarter_turn(z * sin) if TRANSPOSED else z * cos + quarter_turn(z) * sin
