"""Keeping float16 from overflowing before the results are scaled down.

Weights and score gradients are rounded to the inputs' dtype, multiplied, and only then divided by S. In
float16 they can overflow where the result would not, and scaling them all first would flush the small ones.
So a program whose sums come out infinite or NaN makes a second attempt, with those rows shrunk.

That is a separate copy of the loop, so the first attempt's has no more instructions. The copy is not
pipelined, and nothing is hoisted out of it, or it would raise the whole kernel's need for registers.
"""

import triton
import triton.language as tl

# What just overflowed still has 21 bits above float16's smallest step, and values up to 6e10 fit.
SHRINK = tl.constexpr(2.0**-20)


@triton.constexpr_function
def attempts(dtype):
    return 2 if dtype.is_fp16() else 1


@triton.jit
def is_finite(values):
    return tl.abs(values) < float("inf")


@triton.jit
def overflowed(sums):
    return not is_finite(tl.sum(sums))


@triton.jit
def start_attempt(sums, SHRINKS: tl.constexpr):
    """Takes the last attempt's sums. Returns zeros, and the factor for each row of this attempt."""
    if SHRINKS:
        factors = tl.where(is_finite(tl.sum(sums, 1, keep_dims=True)), 1.0, SHRINK)
    else:
        factors = tl.full((sums.shape[0], 1), 1.0, tl.float32)
    return tl.zeros_like(sums), factors
