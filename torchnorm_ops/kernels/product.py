"""The HSTU layer's projection on Hopper, which also writes the silu of its last columns.

Alone, this product is a fifth slower than cuBLAS's. It wins by sparing the silu a pass of its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..internals import surely
from ..meta.common import Empty, Launch
from ..meta.hstu.layer_steps import ProductAndSilu, ProductAndSiluResults
from .common.activations import activate
from .runtime import layout
from .runtime.device import device_of
from .runtime.launcher import Launcher, ceil_div

# Three programs fit an SM, so that one multiplies while the others store.
_TILE, _STEP, _WARPS, _STAGES = 128, 32, 4, 4
_STORED_COLUMNS = _TILE // 2
_DEEPEST = 512  # the product's loss grows with the depth, and the pass that it spares does not


@triton.jit
def store_with_silu(
    sums, first_row, first_column, bias_ptr, y, silu_y, WIDTH: tl.constexpr, PLAIN: tl.constexpr
):
    if bias_ptr is not None:
        column = first_column + tl.arange(0, sums.shape[1])[None, :]
        sums += tl.load(bias_ptr + column, column < WIDTH)
    rounded = sums.to(y.dtype)
    y.store([first_row, first_column], rounded)
    if first_column >= PLAIN:
        silu_y.store([first_row, first_column - PLAIN], activate(rounded.to(tl.float32), "silu").to(y.dtype))


@triton.jit
def product_and_silu(
    x, weight, bias_ptr, y, silu_y, DEPTH: tl.constexpr, WIDTH: tl.constexpr, PLAIN: tl.constexpr
):
    """y = x @ weight + bias        silu_y = silu(y[:, PLAIN:])

    The matrices are descriptors for the copy engine, which keeps every tile within their bounds.
    """
    ROWS: tl.constexpr = x.block_shape[0]
    STEP: tl.constexpr = weight.block_shape[0]
    COLUMNS: tl.constexpr = weight.block_shape[1]
    across = tl.cdiv(WIDTH, COLUMNS)
    first_row, first_column = tl.program_id(0) // across * ROWS, tl.program_id(0) % across * COLUMNS
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, DEPTH, STEP):
        sums = tl.dot(x.load([first_row, first]), weight.load([first, first_column]), sums)
    # By halves, which takes fewer registers.
    left, right = sums.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
    store_with_silu(left, first_row, first_column, bias_ptr, y, silu_y, WIDTH, PLAIN)
    store_with_silu(right, first_row, first_column + COLUMNS // 2, bias_ptr, y, silu_y, WIDTH, PLAIN)


def why_not(a: ProductAndSilu) -> str | None:
    depth, width = a.weight.shape
    if a.x.element_size() != 2 or not device_of(a.x).hopper:
        return "it needs a 16-bit dtype and a Hopper GPU"
    if not all(map(surely, (depth % 8 == 0, width % 8 == 0, a.plain_columns % _STORED_COLUMNS == 0))):
        return "its rows are not whole vectors for the TMA"
    return None if surely(depth <= _DEEPEST) else f"cuBLAS is faster for rows wider than {_DEEPEST}"


def _describe(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    if not matrix.is_contiguous() or matrix.data_ptr() % 16:
        matrix = matrix.clone(memory_format=torch.contiguous_format)
    return TensorDescriptor(matrix, list(matrix.shape), [matrix.shape[1], 1], block_shape=[rows, columns])


def prepare(a: ProductAndSilu) -> Launch:
    depth, width = a.weight.shape
    constants = dict(DEPTH=depth, WIDTH=width, PLAIN=a.plain_columns)
    device = device_of(a.x)
    launcher = Launcher(product_and_silu, device, constants=constants, warps=_WARPS, stages=_STAGES)

    def launch(a: ProductAndSilu, results: ProductAndSiluResults, empty: Empty) -> None:
        # A descriptor needs a CUDA context, which autograd's thread may still lack. Any call of the runtime
        # gives it one, and this one leaves a green context in place and is allowed during a capture.
        if device.gpu is not None:
            torch.cuda.is_current_stream_capturing()
        if rows := a.x.shape[0]:  # a descriptor cannot be empty
            launcher.launch(
                (ceil_div(rows, _TILE) * ceil_div(width, _TILE), 1),
                x=_describe(a.x, _TILE, _STEP),
                weight=_describe(a.weight, _STEP, _TILE),
                bias_ptr=layout.contiguous(a.bias),
                y=_describe(results.y, _TILE, _STORED_COLUMNS),
                silu_y=_describe(results.silu_y, _TILE, _STORED_COLUMNS),
            )

    return launch
