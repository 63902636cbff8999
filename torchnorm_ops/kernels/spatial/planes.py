"""Telling a kernel how many positions an image has.

Triton only learns whether an integer divides by 16. Of a plane's bytes, that is what a vector load needs.
"""

import math

import triton
import triton.language as tl
from torch import Tensor


def count_positions(x: Tensor, channel_dim: int) -> int:
    return math.prod(x.shape[2:] if channel_dim == 1 else x.shape[1:-1])


@triton.jit
def positions_in(plane_bytes, POINTER: tl.constexpr):
    """Given the pointer of x, and not its type, Inductor would take x to be written."""
    return plane_bytes // (POINTER.element_ty.primitive_bitwidth // 8)
