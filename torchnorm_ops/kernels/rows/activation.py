"""The MLP's gated activation as a pass of its own, after cuBLAS. It takes each matrix for one long row."""

from typing import Any

import triton
import triton.language as tl

from ...meta.common import Empty, Launch
from ...meta.mlp.activation import Backward, Forward
from ..common.tile import load, tile_columns, tile_rows
from ..matmul.epilogues import apply_gate, gate_gradients
from ..runtime import layout
from ..runtime.device import device_of
from ..runtime.launcher import Launcher, ceil_div

_BLOCK, _WARPS = 1024, 4


@triton.jit
def own_block(rows, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    block, column = tile_rows(tl.program_id(0), 1), tile_columns(0, 1, BLOCK)
    return block, column, block * BLOCK + column < tl.cast(rows, tl.int64) * WIDTH


@triton.jit(do_not_specialize=["rows"])
def activation_forward(
    gate_ptr, up_ptr, hidden_ptr, rows, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    block, column, mask = own_block(rows, WIDTH, BLOCK)
    place = block, column, mask, BLOCK
    apply_gate(load(gate_ptr, *place), load(up_ptr, *place), place, hidden_ptr, None, None, ACTIVATION)


@triton.jit(do_not_specialize=["rows"])
def activation_backward(
    gate_ptr,
    up_ptr,
    dhidden_ptr,
    dgate_ptr,
    dup_ptr,
    hidden_ptr,
    rows,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    block, column, mask = own_block(rows, WIDTH, BLOCK)
    place = block, column, mask, BLOCK
    dhidden = load(dhidden_ptr, *place)
    gate_gradients(dhidden, place, gate_ptr, up_ptr, dgate_ptr, dup_ptr, hidden_ptr, ACTIVATION)


def _prepare(kernel: Any, a: Forward, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Launch:
    width = int(a.gate.shape[1])
    launcher = Launcher(
        kernel,
        device_of(a.gate),
        constants=dict(ACTIVATION=a.activation, WIDTH=width, BLOCK=_BLOCK),
        positional=(*[f"{name}_ptr" for name in (*inputs, *outputs)], "rows"),
        warps=_WARPS,
    )

    def launch(a: Forward, results: Any, empty: Empty) -> None:
        rows, matrices = a.gate.shape[0], [layout.contiguous(getattr(a, name)) for name in inputs]
        launcher.launch((ceil_div(rows * width, _BLOCK), 1), *matrices, *results, rows)

    return launch


def prepare_forward(a: Forward) -> Launch:
    return _prepare(activation_forward, a, inputs=("gate", "up"), outputs=("hidden",))


def prepare_backward(a: Backward) -> Launch:
    return _prepare(
        activation_backward, a, inputs=("gate", "up", "dhidden"), outputs=("dgate", "dup", "hidden")
    )
