"""What a norm computes, and the op that computes it too."""

import functools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

import torchnorm_ops  # noqa: F401

from .settings import Settings, has_settings

MAX_WIDTH = 2**20
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Precision(NamedTuple):
    """All that decides where a module rounds, and which dtype it returns."""

    device_type: str
    autocast: torch.dtype | None
    x: torch.dtype
    gate: torch.dtype | None
    weight: torch.dtype | None
    bias: torch.dtype | None


class Rounding(NamedTuple):
    out_dtype: torch.dtype
    # Whose dtype the normalized value takes before the weight applies: Llama has "x", and T5 "weight".
    before_weight: Literal["x", "weight"] | None = None
    # Which of "x" and "gate" the module saves for backward as they are, and not as a cast or a product.
    saves: tuple[str, ...] = ()


class Operands(NamedTuple):
    x: Tensor
    gate: Tensor | None
    weight: Tensor | None
    bias: Tensor | None

    def to(self, precision: Precision, device: torch.device) -> "Operands":
        """Leaves out the gate if the precision has none."""

        def cast(tensor: Tensor | None, dtype: torch.dtype | None) -> Tensor | None:
            return None if tensor is None or dtype is None else tensor.to(device, dtype)

        return Operands(
            x=self.x.to(device, precision.x),
            gate=cast(self.gate, precision.gate),
            weight=cast(self.weight, precision.weight),
            bias=cast(self.bias, precision.bias),
        )


@dataclass(frozen=True)
class Formula:
    center: bool = False
    eps: float = 1.0
    weight_offset: float = 0.0
    dimensions: int = 1  # how many of the last ones are normalized together
    group_size: int = -1
    activation: str | None = None  # the gate's
    norm_before_gate: bool = True

    @functools.cached_property
    def is_plain_rms(self) -> bool:
        return self == Formula(eps=self.eps, weight_offset=self.weight_offset)

    def __call__(
        self, x: Tensor, gate: Tensor | None, weight: Tensor | None, bias: Tensor | None, rounding: Rounding
    ) -> Tensor:
        if self.dimensions == 1:
            return self._on_rows(x, gate, weight, bias, rounding)
        gate, weight, bias = (
            None if tensor is None else tensor.flatten(-self.dimensions) for tensor in (gate, weight, bias)
        )
        return self._on_rows(x.flatten(-self.dimensions), gate, weight, bias, rounding).view(x.shape)

    def _on_rows(
        self, x: Tensor, gate: Tensor | None, weight: Tensor | None, bias: Tensor | None, rounding: Rounding
    ) -> Tensor:
        ops = torch.ops.normops
        if rounding.before_weight == "weight" and weight is not None:
            # The ops round only to the dtype of x on their way, so this takes a second pass.
            return self._on_rows(x, gate, None, None, Rounding(weight.dtype)) * weight
        options: dict[str, Any] = {"weight_offset": self.weight_offset, "out_dtype": rounding.out_dtype}
        if self.center:
            return ops.layer_norm(x, weight, bias, self.eps, **options)
        options["round_before_weight"] = rounding.before_weight == "x"
        if bias is not None:  # `rms_norm` takes none
            return ops.dropout_add_rms_norm(x, None, weight, bias, 0.0, self.eps, **options)[0]
        if gate is None and self.group_size == -1:
            return ops.rms_norm(x, weight, self.eps, **options)
        return ops.gated_rms_norm(
            x,
            gate,
            weight,
            self.eps,
            group_size=self.group_size,
            norm_before_gate=self.norm_before_gate,
            activation=self.activation or "silu",
            **options,
        )

    def __str__(self) -> str:
        parts = ["layer norm" if self.center else "RMS norm", f"eps {self.eps:g}"]
        if self.weight_offset:
            parts.append(f"weight offset {self.weight_offset:g}")
        if self.dimensions > 1:
            parts.append(f"over {self.dimensions} dimensions")
        if self.group_size != -1:
            parts.append(f"groups of {self.group_size}")
        if self.activation:
            parts.append(f"{self.activation} gate {'after' if self.norm_before_gate else 'before'} it")
        return ", ".join(parts)


class Call(NamedTuple):
    """A call of a norm that its formula covers."""

    formula: Formula
    operands: Operands
    rounding: Rounding

    def result(self, **options: bool) -> Tensor:
        x, gate, weight, bias = self.operands
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in self.operands):
            x, gate = _safe_to_save(x, "x", self.rounding), _safe_to_save(gate, "gate", self.rounding)
        return self.formula(x, gate, weight, bias, self.rounding, **options)


@dataclass(frozen=True)
class Match:
    """A module's formula, and the calls for which the probes have shown it to hold."""

    formula: Formula
    arguments: tuple[str, ...]  # the module's names for x, and for the gate if it takes one
    weight_name: str | None
    bias_name: str | None
    shape: tuple[int, ...]  # that x ends in; empty if any width serves
    ranks: tuple[int, ...]
    settings: Settings
    roundings: dict[Precision, Rounding]

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The module's result, or `NotImplemented` for a call that the probes did not cover."""
        by_keyword = self.arguments[len(args) :]
        if len(args) > len(self.arguments) or any(name not in by_keyword for name in kwargs):
            return NotImplemented
        call = self.bind(module, *args, *[kwargs.get(name) for name in by_keyword])
        return NotImplemented if call is None else call.result()

    def bind(self, module: nn.Module, x: Any, gate: Any = None) -> Call | None:
        if not self._covers(x) or not (gate is None or (self._covers(gate) and gate.shape == x.shape)):
            return None
        if not has_settings(module, self.settings):
            return None
        # Read on every call, since offloading and sharding replace the parameters.
        weight = getattr(module, self.weight_name) if self.weight_name else None
        bias = getattr(module, self.bias_name) if self.bias_name else None
        for parameter in (weight, bias):
            if parameter is not None and not (_is_ordinary(parameter) and parameter.shape == self.shape):
                return None
        precision = Precision(
            _device_type(x), autocast_dtype(x), x.dtype, _dtype(gate), _dtype(weight), _dtype(bias)
        )
        rounding = self.roundings.get(precision)
        return None if rounding is None else Call(self.formula, Operands(x, gate, weight, bias), rounding)

    def has_run_on(self, device: torch.device) -> bool:
        return any(precision.device_type == device.type for precision in self.roundings)

    def _covers(self, x: Any) -> bool:
        return is_dense(x) and x.ndim in self.ranks and self._fits(x)

    def _fits(self, x: Tensor) -> bool:
        return x.shape[-len(self.shape) :] == self.shape if self.shape else 0 < x.shape[-1] <= MAX_WIDTH


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device_type = _device_type(x)
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def _device_type(x: Tensor) -> str:
    """Of a dense tensor. `x.device.type` takes many times as long."""
    return "cuda" if x.is_cuda else "cpu"


def is_dense(x: Any) -> bool:
    return _is_ordinary(x) and not x.is_nested and (x.is_cuda or x.is_cpu)


def _is_ordinary(value: Any) -> bool:
    """A subclass with its own `__torch_function__`, as for per-sample gradients, may not know the ops."""
    if type(value) in (Tensor, nn.Parameter):
        return True
    return isinstance(value, Tensor) and type(value).__torch_function__ is nn.Parameter.__torch_function__


def _safe_to_save(tensor: Any, name: str, rounding: Rounding) -> Any:
    """The ops save their inputs. Where the module does not, its caller may write to one: `h += norm(h)`."""
    return tensor if tensor is None or (name in rounding.saves and tensor.requires_grad) else tensor.clone()


def _dtype(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype
