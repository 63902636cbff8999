"""Recognizes the norms whose channels come first: group norms and channel norms."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .formula import MAX_WIDTH, Formula, Match, Rounding
from .probe import Probe
from .stand_in import Blueprint, Mismatch

POSITIONS = ((3, 5), (5,), (2, 3, 5))


@dataclass(frozen=True)
class SpatialFormula(Formula):
    dimensions: int = 0
    groups: int = 0  # a channel norm has none
    # Each (rank, whether channels-last) of an input for which the module returns the other memory format.
    turns: frozenset[tuple[int, bool]] = frozenset()

    def __call__(
        self,
        x: Tensor,
        gate: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        rounding: Rounding,
        silu: bool = False,
    ) -> Tensor:
        ops, was_last = torch.ops.normops, is_channels_last(x)
        weight, bias = (None if parameter is None else parameter.flatten() for parameter in (weight, bias))
        x = x.to(torch.promote_types(x.dtype, rounding.out_dtype))
        if self.groups:
            out = ops.group_norm(x, self.groups, weight, bias, self.eps, silu=silu)
        else:
            out = ops.channel_norm(x, weight, bias, self.eps, center=self.center, silu=silu)
        if (x.ndim, was_last) in self.turns:
            out = out.contiguous() if was_last else to_channels_last(out)
        return out.to(rounding.out_dtype)

    def __str__(self) -> str:
        kind = f"{'layer' if self.center else 'RMS'} norm over the channels"
        return f"{f'group norm of {self.groups} groups' if self.groups else kind}, eps {self.eps:g}"


def is_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def to_channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


class SpatialMatch(Match):
    """Its shape is that of the parameters."""

    def _fits(self, x: Tensor) -> bool:
        return x.shape[1] == math.prod(self.shape)


def recognize_spatial(blueprint: Blueprint, gpu: torch.device | None) -> Match:
    """Raises `Mismatch` unless `group_norm` or `channel_norm` computes what the module does."""
    shapes = {shape for _, shape in blueprint.parameters}
    if not shapes:  # one of its settings may be the number of channels
        sizes = {value for _, value in blueprint.settings if type(value) is int}
        shapes = {(size,) for size in sizes}
    elif len(shapes) > 1 or len(blueprint.parameters) > 2:
        shapes = set()
    shapes = {shape for shape in shapes if shape and 1 < math.prod(shape) == max(shape) <= MAX_WIDTH}
    if not shapes:
        raise Mismatch("its parameters are not a weight and a bias for each channel")
    return SpatialProbe.first_match(blueprint, sorted(shapes, reverse=True), gpu)


class SpatialProbe(Probe):
    """Its batches are whole shapes, since a norm of this kind has no row at their end."""

    kind_of_match = SpatialMatch

    def __post_init__(self) -> None:
        self.generator, self.channels = torch.Generator().manual_seed(0), math.prod(self.shape)
        self.row_shape, self.is_gated = (), False
        shapes = [(2, self.channels, *positions) for positions in POSITIONS]
        self.batches = [shape for shape in shapes if self.accepts(shape)]

    def accepts(self, shape: tuple[int, ...]) -> bool:
        try:
            return super().accepts(shape)
        except Mismatch:  # a weight of shape [C, 1, 1] broadcasts an input of too low a rank
            return False

    def check_layout(self) -> None:
        if len(self.stand_in.arguments) > 1:
            raise Mismatch("it takes a second argument")
        if not self.batches:
            self.run(self.operands((2, self.channels, *POSITIONS[0])))  # raises, with the cause

    def fit(self) -> Formula:
        operands = self.operands()
        operands.x.view(-1)[0] = math.nan  # which spreads to the channels that are normalized with it
        reached = int(self.run(operands)[0].isnan().view(self.channels, -1).any(1).sum())
        formulas = [SpatialFormula(center=True), SpatialFormula(center=False)]
        if reached and self.channels % reached == 0:
            formulas.insert(0, SpatialFormula(center=True, groups=self.channels // reached))
        turns = self.turns()
        for formula in formulas:
            formula = replace(formula, eps=self.eps(formula), turns=turns)
            if self.agrees(formula, self.operands()):
                return formula
        raise Mismatch("no op has its formula")

    def turns(self) -> frozenset[tuple[int, bool]]:
        found = set()
        for shape in self.batches:
            operands = self.operands(shape)
            for x in (operands.x, to_channels_last(operands.x)):
                if is_channels_last(self.run(operands._replace(x=x))) != is_channels_last(x):
                    found.add((x.ndim, is_channels_last(x)))
        return frozenset(found)

    def check_shapes(self, formula: Formula) -> None:
        if not all(self.agrees(formula, self.operands(shape)) for shape in self.batches):
            raise Mismatch("its formula depends on its input's shape")

    def small_scales(self, formula: Formula) -> tuple[float, ...]:
        """`F.normalize` has a floor of 1e-12 in place of an eps. Only such tiny values tell them apart."""
        return max(formula.eps**0.5, 1e-9), 1e-3

    def shape_that_shows_rounding(self) -> tuple[int, ...]:
        return self.batches[0]
