"""Launching the Hopper matmul."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon import language as gl

from ...meta.common import Empty, Launch
from ..gluon.tma import Descriptor
from ..runtime.device import device_of
from ..runtime.fallback import FallibleLauncher
from .kernel import hopper_matmul
from .steps import Step
from .tiles import ROWS, STEP

_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)


def _describe(matrix: Tensor, block: list[int]) -> Descriptor:
    return Descriptor(matrix, list(matrix.shape), list(matrix.stride()), block, _LAYOUT)


def prepare(step: Step, a: Any) -> Launch:
    setting, device = step.setting(a), device_of(a.x)
    block = [setting.columns, STEP] if setting.transposed else [STEP, setting.columns]
    options = tuple(map(tl.constexpr, step.options_of(a)))
    constants = dict(EPILOGUE=step.epilogue, SETTING=setting)
    launcher = FallibleLauncher(hopper_matmul, device, constants=constants, warps=4)

    def launch(a: Any, results: Any, empty: Empty) -> None:
        # A descriptor needs a CUDA context, which autograd's thread may still lack. Any call of the runtime
        # gives it one, and this one leaves a green context in place and is allowed during a capture.
        if device.gpu is not None:
            torch.cuda.is_current_stream_capturing()
        weight, *others = [_describe(weight, block) for weight in step.weights_of(a)]
        launcher.launch(
            (min(setting.tiles(a.x.shape[0]), device.sms), 1),
            x=_describe(a.x, [ROWS, STEP]),
            weight=weight,
            other_weight=others[0] if others else None,
            bias_ptrs=step.bias_of(a),
            reads=step.reads_of(a),
            others=(*results, *options),
            rows=a.x.shape[0],
        )

    return launch
