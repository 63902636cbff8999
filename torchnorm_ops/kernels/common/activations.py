"""Silu and the logistic function σ, with their gradients."""

import triton
import triton.language as tl

from .tile import RUNS_PTX


@triton.jit
def exp_minus(z):
    return tl.exp2(z * -1.4426950408889634)


@triton.jit
def sigmoid(z):
    """Within 3 ulp like `tl.sigmoid`, in a third of the instructions."""
    if RUNS_PTX:
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=r,r", [1 + exp_minus(z)], tl.float32, is_pure=True, pack=1
        )
    else:
        return 1 / (1 + exp_minus(z))


@triton.jit
def sigmoid_and_rest(z):
    """σ, and 1 − σ without its cancellation near σ = 1."""
    sigma = sigmoid(z)
    return sigma, tl.minimum(exp_minus(z), 3e38) * sigma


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
        sigma, rest = sigmoid_and_rest(z)
        dy *= sigma * (1 + z * rest if ACTIVATION == "silu" else rest)
    return dy
