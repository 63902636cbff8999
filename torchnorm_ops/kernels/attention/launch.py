"""Launching the attention kernels.

They also compile in what a call's signature leaves out: the number of heads, most strides, the class of the
lengths and the precision of float32 products. So a prepared call keeps a launcher for each mix of those.
"""

from collections.abc import Callable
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
from .strides import Strides


def _head_size(a: Forward) -> int:
    return max(int(a.q.shape[2]), int(a.v.shape[2]))


def _precisions(a: Forward, device: Device) -> tuple[str, str]:
    """Of the products: by default, and where PyTorch allows TF32."""
    if a.q.dtype != torch.float32 or not device.nvidia or device.before_ampere:
        return "ieee", "ieee"
    return ("bf16x6", "bf16x3") if tiling.splits_float32(_head_size(a), device) else ("ieee", "tf32")


class AttentionKernel:
    def __init__(
        self, kernel: Any, a: Forward, choose_tiling: Callable[[int, int, str, Device], tiling.Tiling]
    ) -> None:
        self._kernel, self.device = kernel, device_of(a.q)
        # Before Ampere, Triton uses no tensor cores and multiplies in float32, which takes its room.
        item_bytes = 4 if self.device.before_ampere else a.q.element_size()
        has_fast_math = self.device.nvidia and not self.device.before_ampere
        self._tilings = {
            lengths: choose_tiling(_head_size(a), item_bytes, lengths, self.device)
            for lengths in tiling.LENGTH_CLASSES
        }
        self._planners = {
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
        self._launchers: dict[tuple[Any, ...], Launcher] = {}

    def plan(self, a: Forward, empty: Empty) -> Tensor:
        return self._planners[tiling.length_class(mean_length(a))].plan(a, empty)

    def launch(self, a: Forward, plan: Tensor, heads: int, strides: dict[str, Any], **arguments: Any) -> None:
        lengths = tiling.length_class(mean_length(a))
        full, reduced = self._precisions
        precision = (
            reduced if full != reduced and torch.backends.cuda.matmul.fp32_precision == "tf32" else full
        )
        variant = (lengths, heads, precision, *strides.values())
        if variant not in self._launchers:
            tile = self._tilings[lengths]
            constants = dict(BLOCK=tile.block, STEP=tile.step, HEADS=heads, PRECISION=precision)
            self._launchers[variant] = Launcher(
                self._kernel,
                self.device,
                constants=self._constants | strides | constants,
                warps=tile.warps,
                stages=tile.stages,
                registers=tile.registers,
            )
        self._launchers[variant].launch(
            (plan.shape[0] * heads, 1),
            plan_ptr=plan,
            max_seq_len=a.max_seq_len,
            scaling_seqlen=a.scaling_seqlen,
            **arguments,
        )


def mean_length(a: Forward) -> int:
    """Only a guess when it is traced, so a compiled graph keeps its first tiling and does not recompile."""
    batch = max(internals.size_hint(a.seq_offsets.shape[0]) - 1, 1)
    return internals.size_hint(a.q.shape[0]) // batch


def prepare_forward(a: Forward) -> Launch:
    kernel = AttentionKernel(attention_forward, a, tiling.forward)
    describe, qk_size, v_size = Strides().describe, int(a.q.shape[2]), int(a.v.shape[2])

    def launch(a: Forward, results: Results, empty: Empty) -> None:
        heads = internals.fixed_size(a.q.shape[1])
        q, k = describe(a.q, heads, qk_size), describe(a.k, heads, qk_size)
        v, out = describe(a.v, heads, v_size), describe(results.out, heads, v_size)
        kernel.launch(
            a,
            kernel.plan(a, empty),
            heads,
            strides=dict(
                Q_STRIDE=q.constant_stride,
                K_STRIDE=k.constant_stride,
                V_STRIDE=v.constant_stride,
                OUT_STRIDE=out.constant_stride,
            ),
            q_ptr=q.tensor,
            k_ptr=k.tensor,
            v_ptr=v.tensor,
            out_ptr=out.tensor,
            q_gap=q.gap,
            k_gap=k.gap,
            v_gap=v.gap,
            out_gap=out.gap,
            q_stride=q.stride,
            k_stride=k.stride,
            v_stride=v.stride,
            out_stride=out.stride,
        )

    return launch


def _one_at_a_time(grads: Gradients) -> list[Gradients]:
    none = Gradients(q=None, k=None, v=None, gradient_sums=None)
    return [none._replace(**{name: grad}) for name in "qkv" if (grad := getattr(grads, name)) is not None]


def prepare_backward(a: Backward) -> Launch:
    kernel = AttentionKernel(attention_backward, a, tiling.backward)
    describe, qk_size, v_size = Strides().describe, int(a.q.shape[2]), int(a.v.shape[2])
    together = _head_size(a) <= 128  # registers cannot hold dk and dv of larger heads

    def launch(a: Backward, grads: Gradients, empty: Empty) -> None:
        heads = internals.fixed_size(a.q.shape[1])
        plan = kernel.plan(a, empty)
        q, k = describe(a.q, heads, qk_size), describe(a.k, heads, qk_size)
        v, dout = describe(a.v, heads, v_size), describe(a.dout, heads, v_size)
        projection = projection_arguments(a.before_silu, grads.gradient_sums, plan.shape[0], empty)
        for served in [grads] if together else _one_at_a_time(grads):
            dq, dk = describe(served.q, heads, qk_size), describe(served.k, heads, qk_size)
            dv = describe(served.v, heads, v_size)
            kernel.launch(
                a,
                plan,
                heads,
                strides=dict(
                    Q_STRIDE=q.constant_stride,
                    K_STRIDE=k.constant_stride,
                    V_STRIDE=v.constant_stride,
                    DOUT_STRIDE=dout.constant_stride,
                    DQ_STRIDE=dq.constant_stride,
                    DK_STRIDE=dk.constant_stride,
                    DV_STRIDE=dv.constant_stride,
                ),
                q_ptr=q.tensor,
                k_ptr=k.tensor,
                v_ptr=v.tensor,
                dout_ptr=dout.tensor,
                dq_ptr=dq.tensor,
                dk_ptr=dk.tensor,
                dv_ptr=dv.tensor,
                q_gap=q.gap,
                k_gap=k.gap,
                v_gap=v.gap,
                dout_gap=dout.gap,
                dq_gap=dq.gap,
                dk_gap=dk.gap,
                dv_gap=dv.gap,
                q_stride=q.stride,
                k_stride=k.stride,
                v_stride=v.stride,
                dout_stride=dout.stride,
                dq_stride=dq.stride,
                dk_stride=dk.stride,
                dv_stride=dv.stride,
                **projection,
            )
        add_up(projection["partials_ptr"], grads.gradient_sums, kernel.device)

    return launch
