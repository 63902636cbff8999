"""Launching the Hopper kernel."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ....meta.common import Empty, Launch
from ....meta.hstu.attention import Backward, Forward
from ...runtime.device import device_of
from ...runtime.fallback import FallibleLauncher
from ...runtime.launcher import check_written
from ..portable.launch import mean_length
from ..tile.mask import rule_sizes
from ..tile.projection import NO_PROJECTION, add_up, prepare_finish_dq, projection_arguments
from ..work.plan import Planner
from ..work.visits import Visits, range_constants, range_count
from . import setting
from .kernel import hopper_attention
from .ragged import aligned, describe

_ROLES = {"out": setting.OUT, "dk": setting.DK, "dv": setting.DV, "dq": setting.DQ}
_INPUTS = ("q", "k", "v", "dout")


class HopperKernel:
    def __init__(self, a: Forward, tiling: setting.Tiling, results: dict[str, Tensor]) -> None:
        sizes, self.device = rule_sizes(a), device_of(a.q)
        ranges, as_keys = range_count(a), any(role.as_keys for role in tiling.roles)
        self._is_projected = as_keys or not a.cached
        has_few_context_tokens = 0 < a.contextual_seq_len <= setting.FEW_CONTEXT_TOKENS
        self._setting = setting.Setting(
            **tiling._asdict(),
            heads=a.q.shape[1],
            qk_size=a.q.shape[2],
            v_size=a.v.shape[2],
            causal=a.causal,
            # With the simplest mask, ptxas spills registers in the loop of five products.
            has_targets=a.num_targets is not None or tiling is setting.FIVE_PRODUCTS,
            last_rows=a.cached,
            ranges=ranges,
            has_few_context_tokens=has_few_context_tokens and a.causal and not (ranges or a.cached),
            retries=a.q.dtype == torch.float16,
        )
        tiles: Any = dict(block=self._setting.block, step=setting.ROWS, as_keys=as_keys)
        self._planner = Planner(a, self.device, **tiles, by_sequence=self._setting.adds_to_dq)
        self._visits = Visits(a, self.device, **tiles, mirrors_keys=True)
        strides = {
            f"{name.upper()}_STRIDE": results[name].stride(0) if name in results else None for name in _ROLES
        }
        constants = dict(sizes, **strides, **range_constants(a), SETTING=self._setting)
        if self._setting.adds_to_dq:
            self._finish_dq = prepare_finish_dq(self.device, results["dq"], a.v.shape[2], setting.ROWS)
        else:
            constants |= dict(counters_ptr=None, cells_ptr=None)
        self._launcher = FallibleLauncher(hopper_attention, self.device, constants=constants, warps=4)

    def _describe(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        qk, v = self._setting.qk_columns, self._setting.v_columns
        return {
            name: describe(inputs[name], columns) if name in inputs else None
            for name, columns in zip(_INPUTS, (qk, qk, v, v), strict=True)
        }

    def tiles(self, a: Forward) -> int:
        """How many there may be of a group's 64 rows."""
        return self._planner.slots(a) * self._setting.groups

    def _scratch(self, a: Forward, empty: Empty) -> dict[str, Tensor]:
        count = self._setting.heads_in_scratch * self.tiles(a)
        return dict(
            cells_ptr=empty((count, setting.ROWS, self._setting.qk_columns), torch.float32),
            counters_ptr=empty((count,), torch.int32).zero_(),
        )

    def launch(
        self,
        a: Forward,
        inputs: dict[str, Tensor],
        results: dict[str, Tensor],
        projection: dict[str, Any],
        empty: Empty,
    ) -> None:
        taken = empty((1,), torch.int32)
        plan = self._planner.plan(a, empty, taken).entries
        tickets = plan.shape[0] * self._setting.heads * len(self._setting.roles)
        self._launcher.launch(
            (min(tickets, self.device.sms), 1),
            **self._describe(inputs),
            **{f"{name}_ptr": results.get(name) for name in _ROLES},
            q_ptr=inputs["q"],
            dout_ptr=inputs.get("dout"),
            **projection if self._is_projected else NO_PROJECTION,
            **self._visits.fill(a, plan, empty),
            **self._scratch(a, empty) if self._setting.adds_to_dq else {},
            plan_ptr=plan,
            taken_ptr=taken,
            tickets=tickets,
            alpha=a.alpha,
            max_seq_len=a.max_seq_len,
            scaling_seqlen=a.scaling_seqlen,
        )
        if self._setting.adds_to_dq:
            self._finish_dq(results["dq"], projection)


def _kernels_for(
    a: Forward, results: dict[str, Tensor], through_silu: bool, five: bool
) -> list[HopperKernel]:
    if five:
        return [HopperKernel(a, setting.FIVE_PRODUCTS, results)]
    wanted = [role for name, role in _ROLES.items() if name in results]
    # The roles of a launch share its plan.
    alike = [list(roles) for _, roles in groupby(wanted, key=lambda role: a.cached and role.as_keys)]
    tilings = [
        t for roles in alike for t in setting.tilings(max(a.q.shape[2], a.v.shape[2]), roles, through_silu)
    ]
    return [HopperKernel(a, tiling, results) for tiling in tilings]


def prepare(a: Forward) -> Launch:
    """Forward or backward. A result's heads must lie side by side, as in a slice of a projection."""
    variants: dict[tuple[int, ...], list[HopperKernel]] = {}  # for what a call's key leaves out

    def launch(
        a: Forward,
        inputs: dict[str, Tensor],
        given: dict[str, Tensor | None],
        empty: Empty,
        before_silu: Tensor | None = None,
        sums: Tensor | None = None,
        five: bool = False,
    ) -> None:
        inputs = {name: aligned(tensor) for name, tensor in inputs.items()}
        results = {name: result for name, result in given.items() if result is not None}
        variant = (five, a.q.shape[1], range_count(a), *[result.stride(0) for result in results.values()])
        if variant not in variants:
            variants[variant] = _kernels_for(a, results, before_silu is not None, five)
        kernels = variants[variant]
        tiles = 0 if sums is None else max(kernel.tiles(a) for kernel in kernels)
        projection = projection_arguments(before_silu, sums, tiles, empty)
        for kernel in kernels:
            kernel.launch(a, inputs, results, projection, empty)
        add_up(projection["partials_ptr"], sums, kernels[0].device)

    def forward(a: Forward, results: Any, empty: Empty) -> None:
        (out,) = results
        launch(a, dict(q=a.q, k=a.k, v=a.v), dict(out=out), empty)

    def backward(a: Backward, grads: Any, empty: Empty) -> None:
        inputs, outputs = dict(q=a.q, k=a.k, v=a.v, dout=a.dout), dict(dq=grads.q, dk=grads.k, dv=grads.v)
        tokens, heads, qk_size = a.q.shape
        five = (
            has_five
            # With one, a lone sequence's next head could not start until the one before had ended.
            and setting.heads_in_scratch(heads, qk_size, a.v.shape[2]) > 1
            and setting.five_are_faster(mean_length(a), a.max_attn_len, tokens * heads, sms)
        )
        launch(a, inputs, outputs, empty, a.before_silu, grads.gradient_sums, five)

    if not isinstance(a, Backward):
        return forward
    check_written("hopper_attention", a.needs, written=("q", "k", "v", "gradient_sums"))
    has_five, sms = a.needs.q and a.needs.k and a.needs.v and setting.has_five_products(a), device_of(a.q).sms
    return backward
