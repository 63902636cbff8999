"""The compiled variants of an attention kernel.

They also compile in what a call's signature leaves out: the numbers of heads and of key ranges, most
strides, the class of the lengths and the precision of float32 products. So a prepared call keeps a launcher
for each mix of those.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...meta.common import Empty
from ...meta.hstu.attention import Forward
from ...meta.hstu.bias import has_bias
from ..runtime.device import Device, device_of
from ..runtime.launcher import Grid, Launcher
from . import tiling
from .bias_tables import bias_constants
from .mask import rule_sizes
from .plan import Planner
from .strides import Heads
from .visits import Visits, range_constants, range_count


def head_size(a: Forward) -> int:
    return max(int(a.q.shape[2]), int(a.v.shape[2]))


def _precisions(a: Forward, device: Device) -> tuple[str, str]:
    """Of the products: by default, and where PyTorch allows TF32."""
    if a.q.dtype != torch.float32 or not device.nvidia or device.before_ampere:
        return "ieee", "ieee"
    return ("bf16x6", "bf16x3") if tiling.splits_float32(head_size(a), device) else ("ieee", "tf32")


class AttentionKernel:
    """`tensors` names the kernel's `[tokens, heads, size]` arguments, in the order that `launch` takes."""

    def __init__(
        self,
        kernel: Any,
        a: Forward,
        choose_tiling: Callable[[tiling.Call, Device], tiling.Tiling],
        tensors: Sequence[str],
        **constants: Any,
    ) -> None:
        self._kernel, self.device = kernel, device_of(a.q)
        # Before Ampere, Triton uses no tensor cores and multiplies in float32, which takes its room.
        item_bytes = 4 if self.device.before_ampere else a.q.element_size()
        has_fast_math = self.device.nvidia and not self.device.before_ampere
        self.tilings = {
            lengths: choose_tiling(
                tiling.Call(head_size(a), item_bytes, lengths, has_bias(a), a.key_ranges is not None),
                self.device,
            )
            for lengths in tiling.LENGTH_CLASSES
        }
        self._planners = {
            lengths: Planner(a, self.device, block=tile.block, step=tile.step)
            for lengths, tile in self.tilings.items()
        }
        self._visits = {
            lengths: Visits(a, self.device, block=tile.block, step=tile.step, as_keys="dk" in tensors)
            for lengths, tile in self.tilings.items()
        }
        self._precisions = _precisions(a, self.device)
        self._constants: dict[str, Any] = dict(
            rule_sizes(a),
            **bias_constants(a),
            **range_constants(a),
            **constants,
            alpha=a.alpha,
            CAUSAL=a.causal,
            HAS_TARGETS=a.num_targets is not None,
            A=int(a.q.shape[2]),
            V=int(a.v.shape[2]),
            APPROXIMATE=has_fast_math and a.q.dtype != torch.float32,
            PTX=self.device.nvidia,
        )
        self._tensors = tensors
        self._launchers: dict[tuple[Any, ...], Launcher] = {}

    def plan(self, a: Forward, lengths: str, empty: Empty) -> tuple[Tensor, dict[str, Any]]:
        """With the arguments for its key ranges."""
        plan = self._planners[lengths].plan(a, empty)
        return plan, self._visits[lengths].fill(a, plan, empty)

    def _launcher(
        self, lengths: str, heads: int, ranges: int, precision: str, strides: Sequence[int | None]
    ) -> Launcher:
        tile = self.tilings[lengths]
        constants = dict(BLOCK=tile.block, STEP=tile.step, HEADS=heads, RANGES=ranges, PRECISION=precision)
        if "out" in self._tensors:  # only forward shares
            constants["SHARE"] = math.gcd(heads, tile.share)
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
        self,
        a: Forward,
        plan: Tensor,
        lengths: str,
        heads: int,
        tensors: Sequence[Heads],
        grid: Grid | None = None,
        **others: Any,
    ) -> None:
        """Without a grid, each of the plan's slots gets the programs for its heads."""
        full, reduced = self._precisions
        precision = (
            reduced if full != reduced and torch.backends.cuda.matmul.fp32_precision == "tf32" else full
        )
        pointers, gaps, constant_strides, strides = zip(*tensors, strict=True)
        variant = (lengths, heads, range_count(a), precision, constant_strides)
        if (launcher := self._launchers.get(variant)) is None:
            launcher = self._launchers[variant] = self._launcher(*variant)
        grid = grid or (plan.shape[0] * (heads // math.gcd(heads, self.tilings[lengths].share)), 1)
        launcher.launch(grid, plan, a.max_seq_len, a.scaling_seqlen, *pointers, *gaps, *strides, **others)
