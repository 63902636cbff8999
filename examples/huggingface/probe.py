"""Finds what a module computes: measure the formula's constants, then try to refute it."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from unittest import mock

import torch
from torch import Tensor

from . import backward
from .formula import DTYPES, MAX_WIDTH, Formula, Match, Operands, Precision, Rounding
from .stand_in import Blueprint, Mismatch, OtherDimension, Refused, StandIn, isolated

UNROUNDED = Rounding(torch.float32)
TOLERANCE = 1e-5  # in float32; dividing by n − 1 in place of n shows up to a width of 50,000
BATCHES: tuple[tuple[int, ...], ...] = ((2, 3), (2, 3, 5), (2, 3, 2, 3), (5,), (), (1, 1), (1, 1, 1))
WIDTHS = (24, 7, 4096)  # for a module that has no width of its own


def recognize(blueprint: Blueprint, gpu: torch.device | None) -> Match:
    """Raises `Mismatch` unless the ops compute what the module does."""
    return Probe.first_match(blueprint, _normalized_shapes(blueprint), gpu)


def _normalized_shapes(blueprint: Blueprint) -> list[tuple[int, ...]]:
    """Those worth trying. An empty one stands for any width."""
    declared = [value for _, value in blueprint.settings if isinstance(value, tuple) and value]
    shapes = [shape for _, shape in blueprint.parameters]
    if not shapes:
        return [(), *(tuple(shape) for shape in declared if min(shape) > 0 and math.prod(shape) <= MAX_WIDTH)]
    shape = shapes[0]
    if 0 in shape:
        raise Mismatch("its parameters are empty here, so swap before the model is sharded")
    # A matrix counts only if the module declares its shape, which spares every projection a probe.
    is_row = (len(shape) == 1 or shape in declared) and 0 < math.prod(shape) <= MAX_WIDTH
    if not is_row or shapes not in ([shape], [shape, shape]):
        raise Mismatch("its parameters are not a weight and a bias along the last dimension")
    return [shape]


@dataclass
class Probe:
    """Tests one reading of a module: its normalized shape, and which parameter is which."""

    stand_in: StandIn
    shape: tuple[int, ...]
    weight_name: str | None
    bias_name: str | None

    kind_of_match = Match

    def __post_init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.row_shape, self.is_gated = self.shape or WIDTHS[:1], len(self.stand_in.arguments) == 2
        self.batches = [batch for batch in BATCHES if self.accepts((*batch, *self.row_shape))]

    @classmethod
    def first_match(
        cls, blueprint: Blueprint, shapes: Iterable[tuple[int, ...]], gpu: torch.device | None
    ) -> Match:
        """Tries each shape, and each way to read the parameters as a weight and a bias."""
        stand_in, failures = StandIn(blueprint), []
        first, second, *_ = *(name for name, _ in blueprint.parameters), None, None
        with isolated():
            for shape, names in itertools.product(shapes, dict.fromkeys([(first, second), (second, first)])):
                try:
                    return cls(stand_in, shape, *names).match(gpu)
                except Mismatch as mismatch:
                    failures.append(mismatch)
        raise failures[0]

    def match(self, gpu: torch.device | None) -> Match:
        self.check_layout()
        formula = self.fit()
        self.check_shapes(formula)
        self.check_magnitudes(formula)
        self.check_gradients(formula)
        devices = [torch.device("cpu"), *([gpu] if gpu else [])]
        return self.kind_of_match(
            formula,
            arguments=self.stand_in.arguments,
            weight_name=self.weight_name,
            bias_name=self.bias_name,
            shape=self.shape,
            ranks=tuple({len(batch) + formula.dimensions for batch in self.batches}),
            roundings={key: value for device in devices for key, value in self.roundings(formula, device)},
            settings=tuple(self.stand_in.settings_read.items()),
        )

    def random(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def operands(self, shape: tuple[int, ...] | None = None) -> Operands:
        shape = shape or (*self.batches[0], *self.row_shape)
        return Operands(
            x=self.random(shape) + 0.5,  # a mean tells a layer norm from an RMS norm
            gate=self.random(shape) if self.is_gated else None,
            weight=self.random(self.shape) if self.weight_name else None,
            bias=self.random(self.shape) if self.bias_name else None,
        )

    def run(self, operands: Operands) -> Tensor:
        named = ((self.weight_name, operands.weight), (self.bias_name, operands.bias))
        parameters = {name: tensor for name, tensor in named if name and tensor is not None}
        return self.stand_in(operands.x, operands.gate, parameters)

    def accepts(self, shape: tuple[int, ...]) -> bool:
        try:
            self.run(self.operands(shape))
        except Refused:
            return False
        return True

    def agrees(self, formula: Formula, operands: Operands) -> bool:
        return error(formula(*operands, UNROUNDED), self.run(operands)) <= TOLERANCE

    def check_layout(self) -> None:
        """A group norm is a layer norm on a matrix, so ask also whether the channels may come first."""
        if len(self.shape) == 1:
            other = 5 if self.shape == (3,) else 3
            if any(self.accepts((2, *self.shape, *[other] * rank)) for rank in (1, 2, 3)):
                raise OtherDimension
        if not any(len(batch) > 1 for batch in self.batches):
            self.run(self.operands((*BATCHES[0], *self.row_shape)))  # raises, with the module's own error

    def fit(self) -> Formula:
        plain = Formula(
            dimensions=len(self.row_shape), group_size=self.group_size(), weight_offset=self.weight_offset()
        )
        if self.is_gated:
            gates = itertools.product(("silu", "sigmoid"), (True, False))
            formulas = [replace(plain, activation=name, norm_before_gate=order) for name, order in gates]
        else:
            formulas = [plain, replace(plain, center=True)]
        for formula in formulas:
            formula = replace(formula, eps=self.eps(formula))
            if self.agrees(formula, self.operands()):
                return formula
        raise Mismatch("no op has its formula")

    def group_size(self) -> int:
        """A NaN spreads to the values that are normalized with it."""
        operands, width = self.operands(), math.prod(self.row_shape)
        operands.x.view(-1)[0] = math.nan
        reached = self.run(operands).isnan().flatten()
        size = int(reached.sum())
        if reached[width:].any():
            raise OtherDimension
        if size == width:
            return -1
        if size < 2 or width % size or not self.shape:
            raise Mismatch("no op has its formula")
        return size

    def weight_offset(self) -> float:
        """With a weight of zero, only the offset is left."""
        operands = _without_bias(self.operands())
        if operands.weight is None:
            return 0.0
        at_zero, at_one = (
            self.run(operands._replace(weight=torch.full_like(operands.weight, value))).double()
            for value in (0, 1)
        )
        slope = at_one - at_zero
        return _shortest_decimal(float((at_zero * slope).sum() / slope.square().sum()))

    def eps(self, formula: Formula) -> float:
        """A tiny row is divided by the root of eps alone. No attribute is trusted to hold it."""
        operands = _without_bias(self.operands())
        tiny = operands._replace(x=operands.x * 2.0**-60)
        with_unit_eps = replace(formula, eps=1.0)(*tiny, UNROUNDED)
        eps = float((with_unit_eps.double().norm() / self.run(tiny).double().norm()).square())
        return 0.0 if eps < 2.0**-110 else _shortest_decimal(eps)  # the former is the row's own variance

    def check_shapes(self, formula: Formula) -> None:
        shapes = [(*batch, *self.row_shape) for batch in self.batches]
        if not self.shape:
            shapes += [(*self.batches[0], width) for width in WIDTHS]
            # The module may look for a size that it knows, to tell where the channels are.
            sizes = [size for size in self.stand_in.settings_read.values() if isinstance(size, int)]
            for size in (size for size in sizes if 1 < size <= MAX_WIDTH):
                shapes += filter(self.accepts, [(2, 3, size), (2, size, 3), (2, size, 3, 3)])
        if not all(self.agrees(formula, self.operands(shape)) for shape in shapes):
            raise Mismatch("its formula depends on its input's shape")

    def small_scales(self, formula: Formula) -> tuple[float, ...]:
        return formula.eps**0.5 or 1e-12, 1e-3

    def check_magnitudes(self, formula: Formula) -> None:
        """Rows near the root of eps show where it is added, and large values show a clamp."""
        operands = self.operands()
        cases = [operands._replace(x=operands.x * scale) for scale in self.small_scales(formula)]
        cases += [
            operands._replace(**{name: tensor * 1e6})
            for name, tensor in operands._asdict().items()
            if tensor is not None
        ]
        if not all(self.agrees(formula, case) for case in cases):
            raise Mismatch("it departs from the formula on very small or very large values")

    def check_gradients(self, formula: Formula) -> None:
        operands = self.operands()
        leaves = [tensor for tensor in operands if tensor is not None]
        check_gradients(lambda: formula(*operands, UNROUNDED), lambda: self.run(operands), leaves)

    def shape_that_shows_rounding(self) -> tuple[int, ...]:
        return *self.batches[0][:-1], math.ceil(256 / math.prod(self.row_shape)), *self.row_shape

    def precisions(self, device_type: str) -> Iterator[Precision]:
        """Every one, since the model may be cast or moved after the swap."""
        gates = (None, *DTYPES) if self.is_gated else (None,)
        parameters = DTYPES if self.weight_name or self.bias_name else (None,)
        for autocast, x, gate, dtype in itertools.product((None, *DTYPES[1:]), DTYPES, gates, parameters):
            weight, bias = dtype if self.weight_name else None, dtype if self.bias_name else None
            yield Precision(device_type, autocast, x, gate, weight, bias)

    def roundings(self, formula: Formula, device: torch.device) -> Iterator[tuple[Precision, Rounding]]:
        """The nearest rounding for each precision in which the module runs, and keeps to its formula."""
        exact = self.operands(self.shape_that_shows_rounding())
        exact.x[0] *= max(formula.eps**0.5, 1e-4)  # eps may depend on the dtype
        for precision in self.precisions(device.type):
            try:
                with torch.autocast(device.type, precision.autocast, enabled=precision.autocast is not None):
                    want, saves = self.run_for_backward(exact.to(precision, device))
            except (Mismatch, RuntimeError):  # the latter from a GPU without bfloat16
                continue
            if want.dtype not in DTYPES:
                continue
            # Our side stays on the CPU, so that no kernel is compiled for a precision that is never used.
            operands = exact.to(precision, torch.device("cpu"))
            errors = {
                rounding: error(formula(*operands, rounding), want)
                for rounding in _possible_roundings(formula, precision, want.dtype)
            }
            nearest = min(errors, key=errors.__getitem__)
            dtypes = [dtype for dtype in (*precision, want.dtype) if isinstance(dtype, torch.dtype)]
            if errors[nearest] <= max(TOLERANCE, *(torch.finfo(dtype).eps for dtype in dtypes)):
                yield precision, nearest._replace(saves=saves)

    def run_for_backward(self, operands: Operands) -> tuple[Tensor, tuple[str, ...]]:
        """The result on the CPU, and the names of the inputs whose own memory the module saves."""
        inputs = {
            name: tensor.detach().requires_grad_()
            for name, tensor in (("x", operands.x), ("gate", operands.gate))
            if tensor is not None
        }
        saved: set[int] = set()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.add(t.data_ptr()), torch.as_tensor):
            out = self.run(operands._replace(**inputs))
        return out.detach().cpu(), tuple(
            name for name, tensor in inputs.items() if tensor.data_ptr() in saved
        )


def check_gradients(
    ours: Callable[[], Tensor], theirs: Callable[[], Tensor], leaves: Sequence[Tensor]
) -> None:
    def gradients(out: Tensor) -> Tensor:
        dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1), dtype=torch.float32)
        return torch.cat([gradient.flatten() for gradient in backward.gradients(out, leaves, dout)])

    for leaf in leaves:
        leaf.requires_grad_()
    got = gradients(ours())
    # Only autograd's engine would run a hook.
    with mock.patch.object(Tensor, "register_hook", side_effect=Mismatch("it hooks its gradients")):
        out = theirs()
    try:
        want = gradients(out)
    except RuntimeError as cause:
        raise Mismatch(f"its gradients raise an error: {cause}") from cause
    if not error(got, want) <= 10 * TOLERANCE:  # a gradient is a difference, and so less exact
        raise Mismatch("its gradients are not its formula's")


def _possible_roundings(formula: Formula, precision: Precision, out_dtype: torch.dtype) -> Iterator[Rounding]:
    yield Rounding(out_dtype)
    if not formula.center:
        yield Rounding(out_dtype, before_weight="x")
    only_scales = not (precision.bias or precision.gate or formula.weight_offset)
    if only_scales and precision.weight == out_dtype and out_dtype not in (precision.x, torch.float32):
        yield Rounding(out_dtype, before_weight="weight")


def _without_bias(operands: Operands) -> Operands:
    return operands if operands.bias is None else operands._replace(bias=torch.zeros_like(operands.bias))


def error(got: Tensor, want: Tensor) -> float:
    return float((got.double() - want.double()).norm() / want.double().norm())


def _shortest_decimal(measured: float) -> float:
    """The constant as its author wrote it, without the noise of float32."""
    if not math.isfinite(measured):
        raise Mismatch("no op has its formula")
    decimals = (float(f"{measured:.{digits}g}") for digits in itertools.count(1))
    return next(decimal for decimal in decimals if math.isclose(decimal, measured, rel_tol=1e-6))
