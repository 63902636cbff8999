"""What the plain norms' kernels share."""

import triton
import triton.language as tl

from ..common.activations import activate_grad, sigmoid_and_rest
from ..common.tile import rounded, row_stride


@triton.jit
def past_token_gaps(x_ptr, row, heads, x_gap, x_2d_stride, WIDTH: tl.constexpr):
    """In a view of a packed projection, another gap follows each token's heads."""
    if x_2d_stride is not None:
        token_gap = x_2d_stride - tl.cast(heads, tl.int64) * row_stride(WIDTH, x_gap)
        x_ptr += row // tl.maximum(heads, 1) * token_gap
    return x_ptr


@triton.jit
def through_activation(dy, x, xhat, weight, bias, ACTIVATION: tl.constexpr, ROUND_TO: tl.constexpr):
    """The gradient of normed, xhat as the weight saw it, and the part of dx that bypasses the norm."""
    weighted = rounded(xhat, ROUND_TO)
    normed = weighted * weight + bias
    if ACTIVATION == "swish":
        sigma, rest = sigmoid_and_rest(normed)
        direct = dy * sigma
        dnormed = direct * (x * rest)
    else:
        dnormed, direct = activate_grad(dy, normed, ACTIVATION), -0.0
    return dnormed, weighted, direct
