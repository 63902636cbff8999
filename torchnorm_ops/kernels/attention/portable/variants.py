"""The compiled variants of an attention kernel.

They also compile in what a call's key leaves out: the numbers of heads and of key ranges, most
strides, a cache's layout, the class of the lengths and the precision of float32 products. So a prepared call
keeps a launcher for each mix of those.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....meta.common import Empty
from ....meta.hstu.attention import Forward
from ....meta.hstu.bias import has_bias
from ....meta.hstu.paged import Attend
from ...runtime.device import Device, device_of
from ...runtime.launcher import Grid, Launcher
from ...runtime.overlap import can_overlap
from ..bias.tables import bias_constants
from ..tile.mask import rule_sizes
from ..work import tiling
from ..work.plan import Plan, Planner
from ..work.visits import Visits, range_constants, range_count
from .pages import page_constants, page_layout
from .strides import Heads


def head_size(a: Forward) -> int:
    return max(int(a.q.shape[2]), int(a.v.shape[2]))


def _precisions(a: Forward, device: Device) -> tuple[str, str]:
    """Of the products: by default, and where PyTorch allows TF32."""
    if a.q.dtype != torch.float32 or not device.nvidia or device.before_ampere:
        return "ieee", "ieee"
    return ("bf16x6", "bf16x3") if tiling.splits_float32(head_size(a), device) else ("ieee", "tf32")


@dataclass(frozen=True, eq=False)
class Tiled:
    """How one class of lengths, with one number of heads, is shared among programs."""

    tile: tiling.Tiling
    heads: int
    programs: int  # for each slot
    planner: Planner
    visits: Visits

    def plan(self, a: Forward, empty: Empty) -> tuple[Plan, dict[str, Any]]:
        """With the kernel's arguments for its key ranges."""
        plan = self.planner.plan(a, empty)
        return plan, self.visits.fill(a, plan.entries, empty)


class AttentionKernel:
    """`tensors` names the kernel's `[tokens, heads, size]` arguments, in the order that `launch` takes.

    `as_keys` says that its tiles serve as keys.
    `takes_turns` says that it puts a product's tiles in shared memory only when the last product is done.
    """

    def __init__(
        self,
        kernel: Any,
        a: Forward,
        choose_tiling: Callable[[tiling.Call, Device], tiling.Tiling],
        tensors: Sequence[str],
        as_keys: bool = False,
        takes_turns: bool = False,
        **constants: Any,
    ) -> None:
        self._kernel, self.device = kernel, device_of(a.q)
        # Before Ampere, Triton uses no tensor cores and multiplies in float32, which takes its room.
        item_bytes = 4 if self.device.before_ampere else a.q.element_size()
        has_fast_math = self.device.nvidia and not self.device.before_ampere
        call = (head_size(a), item_bytes, has_bias(a), a.key_ranges is not None, isinstance(a, Attend))
        self._choose_tiling = lambda lengths: choose_tiling(tiling.Call(*call, lengths=lengths), self.device)
        self._precisions = _precisions(a, self.device)
        sizes = int(a.q.shape[2]), int(a.v.shape[2])
        # The bfloat16 parts of float32 tiles are made one product at a time.
        takes_turns |= a.q.dtype == torch.float32
        qk_columns, v_columns = tiling.tile_columns(sizes, takes_turns, self.device)
        self._constants: dict[str, Any] = dict(
            rule_sizes(a),
            **bias_constants(a),
            **range_constants(a),
            **constants,
            CAUSAL=a.causal,
            HAS_TARGETS=a.num_targets is not None,
            A=sizes[0],
            V=sizes[1],
            A_COLUMNS=qk_columns,
            V_COLUMNS=v_columns,
            APPROXIMATE=has_fast_math and a.q.dtype != torch.float32,
            PTX=self.device.nvidia,
            # The bias's lookups read memory that must not change while their kernel lives.
            OVERLAP=can_overlap(self.device) and not has_bias(a),
        )
        self._tensors, self._as_keys = tensors, as_keys
        self._tiled: dict[tuple[str, int], Tiled] = {}  # not `functools.cache`, which would keep `a`
        self._launcher_for = functools.cache(self._launcher)

    def tiled(self, a: Forward, lengths: str, heads: int) -> Tiled:
        if (found := self._tiled.get((lengths, heads))) is None:
            tile = self._choose_tiling(lengths)
            programs = heads // math.gcd(heads, tile.share)
            splitting = tiling.splitting(programs, self.device) if lengths in tiling.SPLIT_CLASSES else None
            tiles: Any = dict(block=tile.block, step=tile.step, as_keys=self._as_keys)
            planner, visits = (
                Planner(a, self.device, **tiles, splitting=splitting),
                Visits(a, self.device, **tiles),
            )
            found = self._tiled[lengths, heads] = Tiled(tile, heads, programs, planner, visits)
        return found

    def _launcher(
        self,
        tiled: Tiled,
        ranges: int,
        precision: str,
        strides: Sequence[int | None],
        pages: tuple[int, ...] | None,
    ) -> Launcher:
        tile, heads = tiled.tile, tiled.heads
        constants = dict(BLOCK=tile.block, STEP=tile.step, HEADS=heads, RANGES=ranges, PRECISION=precision)
        if "out" in self._tensors:  # only forward shares heads, splits tiles and reads pages
            constants |= dict(page_constants(pages), SHARE=heads // tiled.programs)
            constants |= {} if tiled.planner.most_parts else dict(parts_ptr=None)
        constants |= {
            f"{name.upper()}_STRIDE": stride for name, stride in zip(self._tensors, strides, strict=True)
        }
        layouts = [f"{name}_{part}" for part in ("ptr", "gap", "stride") for name in self._tensors]
        return Launcher(
            self._kernel,
            self.device,
            constants=self._constants | constants,
            positional=("plan_ptr", "alpha", "max_seq_len", "scaling_seqlen", *layouts),
            warps=tile.warps,
            stages=tile.stages,
            registers=tile.registers,
            starts_early=self._constants["OVERLAP"],
        )

    def launch(
        self,
        a: Forward,
        plan: Tensor,
        tiled: Tiled,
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
        pages = page_layout(a) if isinstance(a, Attend) else None
        launcher = self._launcher_for(tiled, range_count(a), precision, constant_strides, pages)
        grid = grid or (plan.shape[0] * tiled.programs, 1)
        launcher.launch(
            grid, plan, a.alpha, a.max_seq_len, a.scaling_seqlen, *pointers, *gaps, *strides, **others
        )
