"""What happens to a piece of a matmul's result. The kernels that follow cuBLAS call the same functions.

Each takes the piece, already rounded as cuBLAS would store it, then its place, the matrices that it reads,
those that it writes, and its options. A place is the row, column, mask and width for `load` and `store`.
"""

import triton
import triton.language as tl

from ..common.activations import activate, sigmoid, sigmoid_and_rest
from ..common.tile import load, store


@triton.jit
def logit_and_slope(z, ACTIVATION: tl.constexpr):
    """Both activations are z·σ(logit). The slope is the logit's derivative."""
    if ACTIVATION == "silu":
        logit, slope = z, 1.0
    else:
        LINEAR: tl.constexpr = 1.5957691216057308  # 2·sqrt(2/π)
        CUBIC: tl.constexpr = LINEAR * 0.044715
        square = tl.minimum(z * z, 400.0)  # σ is 0 or 1 by then, and an infinite slope would give NaN
        logit, slope = z * (LINEAR + CUBIC * square), LINEAR + 3 * CUBIC * square
    return logit, slope


@triton.jit
def apply_gate(gate, up, place, hidden_ptr, gate_ptr, up_ptr, ACTIVATION: tl.constexpr):
    """hidden = act(gate)·up"""
    logit, _ = logit_and_slope(gate, ACTIVATION)
    store(gate_ptr, *place, gate)
    store(up_ptr, *place, up)
    store(hidden_ptr, *place, gate * sigmoid(logit) * up)


@triton.jit
def gate_gradients(
    dhidden, place, gate_ptr, up_ptr, dgate_ptr, dup_ptr, hidden_ptr, ACTIVATION: tl.constexpr
):
    """dgate = dhidden·up·act'(gate)        dup = dhidden·act(gate)        hidden = act(gate)·up"""
    gate, up = load(gate_ptr, *place), load(up_ptr, *place)
    logit, slope = logit_and_slope(gate, ACTIVATION)
    sigma, rest = sigmoid_and_rest(logit)
    activated = gate * sigma
    store(dgate_ptr, *place, dhidden * up * (sigma + activated * rest * slope))
    store(dup_ptr, *place, dhidden * activated)
    store(hidden_ptr, *place, activated * up)


@triton.jit
def add_skip(product, place, skip_ptr, out_ptr):
    """out = skip + product"""
    store(out_ptr, *place, load(skip_ptr, *place) + product)


@triton.jit
def also_silu(product, place, y_ptr, silu_y_ptr, PLAIN: tl.constexpr):
    """y = product        silu_y = silu(y[:, PLAIN:])"""
    row, column, mask, width = place
    store(y_ptr, *place, product)
    if tl.max(column) >= PLAIN:
        store(
            silu_y_ptr,
            row,
            column - PLAIN,
            mask & (column >= PLAIN),
            width - PLAIN,
            activate(product, "silu"),
        )
