"""Silu and the logistic function σ, with their gradients."""

import triton
import triton.language as tl


@triton.jit
def exp_minus(z):
    return tl.exp2(z * -1.4426950408889634)


@triton.jit
def sigmoid(z):
    """Within 3 ulp like `tl.sigmoid`, in a third of the instructions."""
    root = tl.rsqrt(1 + exp_minus(z))
    return root * root


@triton.jit
def activate(z, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        z = z * sigmoid(z)
    elif ACTIVATION == "sigmoid":
        z = sigmoid(z)
    return z


@triton.jit
def activate_grad(dy, z, ACTIVATION: tl.constexpr):
    if ACTIVATION != "none":
        sigma = sigmoid(z)
        rest = tl.minimum(exp_minus(z), 3e38) * sigma  # 1 - σ, without its cancellation near σ = 1
        dy *= sigma * (1 + z * rest if ACTIVATION == "silu" else rest)
    return dy
