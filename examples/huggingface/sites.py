"""What a rewritten `forward` calls. Where a fusion no longer holds, a step makes the original call."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .activation import Activation, why_called
from .formula import Call, Match, autocast_dtype, is_dense
from .mlp import GatedMLP
from .rotary import Rotation
from .spatial import SpatialFormula
from .swap import Fused


@dataclass(frozen=True)
class Deferred:
    """A norm that waits for the call that reads its result. Only that call ever sees this object."""

    call: Call
    transposes: tuple[tuple[int, int], ...] = ()

    def transpose(self, first: int, second: int) -> "Deferred":
        return Deferred(self.call, (*self.transposes, (first, second)))

    def transposed(self, tensor: Tensor) -> Tensor:
        return functools.reduce(lambda view, axes: view.transpose(*axes), self.transposes, tensor)

    def result(self, **options: bool) -> Tensor:
        return self.transposed(self.call.result(**options))

    def rotated(self, rotation: Rotation, tables: Any) -> Tensor | None:
        """The norm and the rotation as one op, if there is one for them."""
        formula, (x, _, weight, _), rounding = self.call
        moves_columns = any(axis in (-1, x.ndim - 1) for axes in self.transposes for axis in axes)
        if moves_columns or not _is_plain_rms(self.call):
            return None
        found = rotation.form_for(heads := self.transposed(x), tables)
        if found is None or found[1] != x.dtype:
            return None
        # The op saves x. Autograd notices a later write to it, except under a hook such as a checkpoint's.
        if "x" not in rounding.saves and torch._C._autograd._top_saved_tensors_default_hooks(False):
            heads = heads.clone()
        options = dict(weight_offset=formula.weight_offset, round_before_weight=rounding.before_weight == "x")
        op = functools.partial(torch.ops.normops.rms_norm_rope, weight=weight, eps=formula.eps, **options)
        return found[0].apply(heads, tables, x.dtype, op)


def _is_plain_rms(call: Call) -> bool:
    formula, operands, rounding = call
    return formula.is_plain_rms and operands.bias is None and rounding.out_dtype == operands.x.dtype


def _match_of(module: Any) -> Any:
    """None if the module has to be called."""
    return module.match_if_unchanged() if isinstance(module, Fused) and not why_called(module) else None  # type: ignore[arg-type]


def _bound(norm: Any, x: Any) -> Call | None:
    match = _match_of(norm)
    return match.bind(norm, x) if isinstance(match, Match) else None


def _result(value: Any) -> Any:
    return value.result() if isinstance(value, Deferred) else value


@dataclass(frozen=True)
class Sites:
    rotations: tuple[Rotation, ...]
    silus: tuple[Activation, ...]

    def defer(self, norm: Any, x: Any) -> Any:
        return norm(x) if (call := _bound(norm, x)) is None else Deferred(call)

    def block(self, norm: Any, mlp: Any, first: Any, second: Any) -> Any:
        """`s + mlp(norm(s))` for the sum s of the two, or `NotImplemented`."""
        call, gated = _bound(norm, first), _match_of(mlp)
        if call is None or not _is_plain_rms(call) or not isinstance(gated, GatedMLP):
            return NotImplemented
        are_alike = is_dense(second) and (first.shape, first.dtype) == (second.shape, second.dtype)
        if not are_alike or not first.is_contiguous() or not second.is_contiguous() or autocast_dtype(first):
            return NotImplemented
        if (weights := gated.weights_for(mlp, first)) is None:
            return NotImplemented
        options = dict(gated.options(weights), eps=call.formula.eps, weight_offset=call.formula.weight_offset)
        return torch.ops.normops.rms_norm_mlp(first, second, call.operands.weight, **options)

    def silu(self, function: Any, x: Any) -> Any:
        is_spatial = isinstance(x, Deferred) and isinstance(x.call.formula, SpatialFormula)
        if is_spatial and (function is F.silu or any(silu.stands_for(function) for silu in self.silus)):
            return x.result(silu=True)
        return function(_result(x))

    def rotate(self, site: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        rotation = self.rotations[site]
        if not rotation.function.is_still(function):
            return function(*map(_result, args), **kwargs)
        count, tables = rotation.signature.rotated, rotation.tables_in(args)
        results = [x.rotated(rotation, tables) if isinstance(x, Deferred) else None for x in args[:count]]
        if any(result is None for result in results):
            args = tuple(map(_result, args))
            forms: list[Any] = [rotation.form_for(x, tables) for x in args[:count]]
            if not all(forms):
                return function(*args, **kwargs)
            results = [form.apply(x, tables, dtype) for (form, dtype), x in zip(forms, args, strict=False)]
        return results[0] if count == 1 else tuple(results)
