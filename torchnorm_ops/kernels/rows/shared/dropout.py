"""The dropout mask of docs/dropout.md, in Triton."""

import triton
import triton.language as tl


@triton.jit
def load_seed(seed_ptr):
    return 0 if seed_ptr is None else tl.load(seed_ptr)


@triton.jit
def philox_words(seed, octet, row, STREAM: tl.constexpr):
    """Philox4x32-10. `tl.philox` gives the same bits, with two multiplications where this has one."""
    c0, row = tl.broadcast(octet.to(tl.uint32), row)
    c1, c2, c3 = row.to(tl.uint32), (row >> 32).to(tl.uint32), tl.full(c0.shape, STREAM, tl.uint32)
    for i in tl.static_range(10):
        k0 = ((seed & 0xFFFFFFFF) + i * 0x9E3779B9).to(tl.uint32)
        k1 = ((seed >> 32) + i * 0xBB67AE85).to(tl.uint32)
        left, right = c0.to(tl.uint64) * 0xD2511F53, c2.to(tl.uint64) * 0xCD9E8D57
        c0, c2 = (right >> 32).to(tl.uint32) ^ c1 ^ k0, (left >> 32).to(tl.uint32) ^ c3 ^ k1
        c1, c3 = right.to(tl.uint32), left.to(tl.uint32)
    return c0, c1, c2, c3


@triton.jit
def random_bits(seed, row, first_column, STREAM: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr):
    """Each element's 16 bits, as the upper half of a word. A Philox call serves RUN columns: 8, 4, 2 or 1."""
    octet = first_column // 8 + tl.arange(0, BLOCK // 8)[None, :]  # which group of eight columns
    if RUN < 8:
        column = first_column + tl.arange(0, BLOCK // RUN)[None, :] * RUN
        octet = column // 8
    a, b, c, d = philox_words(seed, octet, row, STREAM)
    if RUN == 8:
        words = tl.join(tl.join(a, c), tl.join(b, d))
    else:
        a, b = tl.where(column & 4 == 0, a, c), tl.where(column & 4 == 0, b, d)
        words = tl.join(a, b) if RUN == 4 else tl.where(column & 2 == 0, a, b)
    if RUN == 1:
        bits = tl.where(column & 1 == 0, words << 16, words)
    else:
        words = words.reshape(row.shape[0], BLOCK // 2)
        bits = tl.join(words << 16, words).reshape(row.shape[0], BLOCK)
    return bits


@triton.jit
def logical_rows(row_ids_ptr, row, row_mask):
    """Where these rows lie in the whole tensor, of which the kernel may have only a shard."""
    return row if row_ids_ptr is None else tl.load(row_ids_ptr + row, row_mask, other=0)


@triton.jit
def keep_mask(
    seed, row, first_column, threshold, STREAM: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr = 8
):
    """`threshold` is None in place of 0. RUN is a divisor of 8 that divides `first_column`."""
    if threshold is None:
        keep = tl.full((row.shape[0], BLOCK), True, tl.int1)
    else:
        bits = random_bits(seed, row, first_column, STREAM, BLOCK, RUN)
        keep = bits > (tl.cast(threshold, tl.uint32) << 16) - 1  # unlike >=, right for a threshold of 2^16
    return keep


@triton.jit
def drop(z, keep, scale):
    """Dropout, which is its own gradient. `scale` is None when it is off."""
    if scale is not None:
        # In this order, since the compiler would move a final select past the rounding, where it costs more.
        z = tl.where(keep, z, 0.0) * tl.cast(scale, tl.float32)
    return z
