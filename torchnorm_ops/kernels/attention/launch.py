"""Launching the attention kernels.

They also compile in what a call's signature leaves out: the number of heads, most strides, the class of the
lengths and the precision of float32 products. So a prepared call keeps a launcher for each mix of those.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import internals
from ...meta.common import Empty, Launch
from ...meta.hstu.attention import Backward, Forward, Gradients, Results
from ..runtime.device import Device, device_of
from ..runtime.launcher import Launcher
from . import tiling
from .backward import attention_backward
from .forward import attention_forward
from .mask import rule_sizes
from .plan import Planner
from .projection import add_up, projection_arguments
from .strides import Heads, Strides


def _head_size(a: Forward) -> int:
    return max(int(a.q.shape[2]), int(a.v.shape[2]))


def _precisions(a: Forward, device: Device) -> tuple[str, str]:
    """Of the products: by default, and where PyTorch allows TF32."""
    if a.q.dtype != torch.float32 or not device.nvidia or device.before_ampere:
        return "ieee", "ieee"
    return ("bf16x6", "bf16x3") if tiling.splits_float32(_head_size(a), device) else ("ieee", "tf32")


class AttentionKernel:
    """`tensors` names the kernel's `[tokens, heads, size]` arguments, in the order that `launch` takes."""

    def __init__(
        self,
        kernel: Any,
        a: Forward,
        choose_tiling: Callable[[int, int, str, Device], tiling.Tiling],
        tensors: Sequence[str],
    ) -> None:
        self._kernel, self.device = kernel, device_of(a.q)
        # Before Ampere, Triton uses no tensor cores and multiplies in float32, which takes its room.
        item_bytes = 4 if self.device.before_ampere else a.q.element_size()
        has_fast_math = self.device.nvidia and not self.device.before_ampere
        self._tilings = {
            lengths: choose_tiling(_head_size(a), item_bytes, lengths, self.device)
            for lengths in tiling.LENGTH_CLASSES
        }
        self.planners = {
            lengths: Planner(a, self.device, block=tile.block, step=tile.step)
            for lengths, tile in self._tilings.items()
        }
        self._precisions = _precisions(a, self.device)
        self._constants: dict[str, Any] = dict(
            rule_sizes(a),
            alpha=a.alpha,
            CAUSAL=a.causal,
            HAS_TARGETS=a.num_targets is not None,
            A=int(a.q.shape[2]),
            V=int(a.v.shape[2]),
            APPROXIMATE=has_fast_math and a.q.dtype != torch.float32,
        )
        self._tensors = tensors
        self._launchers: dict[tuple[Any, ...], Launcher] = {}

    def _launcher(self, lengths: str, heads: int, precision: str, strides: Sequence[int | None]) -> Launcher:
        tile = self._tilings[lengths]
        constants = dict(BLOCK=tile.block, STEP=tile.step, HEADS=heads, PRECISION=precision)
        constants |= {
            f"{name.upper()}_STRIDE": stride for name, stride in zip(self._tensors, strides, strict=True)
        }
        layouts = [f"{name}_{part}" for part in ("ptr", "gap", "stride") for name in self._tensors]
        return Launcher(
            self._kernel,
            self.device,
            constants=self._constants | constants,
            positional=("plan_ptr", "max_seq_len", "scaling_seqlen", *layouts),
            warps=tile.warps,
            stages=tile.stages,
            registers=tile.registers,
        )

    def launch(
        self, a: Forward, plan: Tensor, lengths: str, heads: int, tensors: Sequence[Heads], **others: Any
    ) -> None:
        full, reduced = self._precisions
        precision = (
            reduced if full != reduced and torch.backends.cuda.matmul.fp32_precision == "tf32" else full
        )
        pointers, gaps, constant_strides, strides = zip(*tensors, strict=True)
        variant = (lengths, heads, precision, constant_strides)
        if (launcher := self._launchers.get(variant)) is None:
            launcher = self._launchers[variant] = self._launcher(*variant)
        grid = (plan.shape[0] * heads, 1)
        launcher.launch(grid, plan, a.max_seq_len, a.scaling_seqlen, *pointers, *gaps, *strides, **others)


def mean_length(a: Forward) -> int:
    """Only a guess when it is traced, so a compiled graph keeps its first tiling and does not recompile."""
    batch = max(internals.size_hint(a.seq_offsets.shape[0]) - 1, 1)
    return internals.size_hint(a.q.shape[0]) // batch


def prepare_forward(a: Forward) -> Launch:
    kernel = AttentionKernel(attention_forward, a, tiling.forward, tensors=("q", "k", "v", "out"))
    describe, qk_size, v_size = Strides().describe, int(a.q.shape[2]), int(a.v.shape[2])

    def launch(a: Forward, results: Results, empty: Empty) -> None:
        heads, lengths = internals.fixed_size(a.q.shape[1]), tiling.length_class(mean_length(a))
        tensors = describe((a.q, a.k, a.v, results.out), heads, sizes=(qk_size, qk_size, v_size, v_size))
        kernel.launch(a, kernel.planners[lengths].plan(a, empty), lengths, heads, tensors)

    return launch


def _one_at_a_time(grads: Gradients) -> list[Gradients]:
    none = Gradients(q=None, k=None, v=None, gradient_sums=None)
    return [none._replace(**{name: grad}) for name in "qkv" if (grad := getattr(grads, name)) is not None]


def prepare_backward(a: Backward) -> Launch:
    names = ("q", "k", "v", "dout", "dq", "dk", "dv")
    kernel = AttentionKernel(attention_backward, a, tiling.backward, tensors=names)
    describe, qk_size, v_size = Strides().describe, int(a.q.shape[2]), int(a.v.shape[2])
    together = _head_size(a) <= 128  # registers cannot hold dk and dv of larger heads

    def launch(a: Backward, grads: Gradients, empty: Empty) -> None:
        heads, lengths = internals.fixed_size(a.q.shape[1]), tiling.length_class(mean_length(a))
        plan = kernel.planners[lengths].plan(a, empty)
        inputs = describe((a.q, a.k, a.v, a.dout), heads, sizes=(qk_size, qk_size, v_size, v_size))
        projection = projection_arguments(a.before_silu, grads.gradient_sums, plan.shape[0], empty)
        for served in [grads] if together else _one_at_a_time(grads):
            outputs = describe((served.q, served.k, served.v), heads, sizes=(qk_size, qk_size, v_size))
            kernel.launch(a, plan, lengths, heads, inputs + outputs, **projection)
        add_up(projection["partials_ptr"], grads.gradient_sums, kernel.device)

    return launch
