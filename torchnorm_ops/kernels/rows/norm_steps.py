"""What the plain norms' kernels share."""

import triton
import triton.language as tl

from ..common.activations import activate, activate_grad, sigmoid, sigmoid_and_rest
from ..common.tile import load_parameter, rounded, row_stride, store


@triton.jit
def past_token_gaps(x_ptr, row, heads, x_gap, x_2d_stride, WIDTH: tl.constexpr):
    """In a view of a packed projection, another gap follows each token's heads."""
    if x_2d_stride is not None:
        token_gap = x_2d_stride - tl.cast(heads, tl.int64) * row_stride(WIDTH, x_gap)
        x_ptr += row // tl.maximum(heads, 1) * token_gap
    return x_ptr


@triton.jit
def write_y(
    tile,
    xhat,
    x,
    y_ptr,
    skip_ptr,
    weight_ptr,
    bias_ptr,
    skip_bias_ptr,
    weight_offset,
    ACTIVATION: tl.constexpr,
    ROUND_TO: tl.constexpr,
    WIDTH: tl.constexpr,
):
    weight = load_parameter(weight_ptr, tile.column, tile.column < WIDTH, 1.0, weight_offset)
    normed = rounded(xhat, ROUND_TO) * weight + load_parameter(
        bias_ptr, tile.column, tile.column < WIDTH, 0.0
    )
    y = x * sigmoid(normed) if ACTIVATION == "swish" else activate(normed, ACTIVATION)
    store(y_ptr, tile.row, tile.column, tile.mask, WIDTH, y)
    skip = x + load_parameter(skip_bias_ptr, tile.column, tile.column < WIDTH, 0.0)
    store(skip_ptr, tile.row, tile.column, tile.mask, WIDTH, skip)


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
