"""Ops that only the HSTU layer's own ops call, so that no saved program names them."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .. import norm
from ..common import Empty, Matrix, Needs, ShapeAndDtype, column_sums


@dataclass(slots=True)
class Silu:
    x: Tensor  # columns of a projection


class SiluResults(NamedTuple):
    y: Tensor


@dataclass(slots=True, kw_only=True)
class SiluBackward(Silu):
    dy: Tensor
    needs: Needs

    @property
    def dx_sums(self) -> ShapeAndDtype:
        return column_sums(self.x.shape[-1], self.x.dtype)


class SiluGradients(NamedTuple):
    x: Tensor | None
    dx_sums: Tensor | None


def allocate_silu(a: Silu, empty: Empty) -> SiluResults:
    return SiluResults(empty(a.x.shape, a.x.dtype))


@dataclass(slots=True)
class ProductAndSilu:
    x: Tensor
    weight: Matrix
    bias: Tensor | None
    plain_columns: int  # the first of the product's, whose silu is not wanted


class ProductAndSiluResults(NamedTuple):
    y: Tensor
    silu_y: Tensor


def allocate_product_and_silu(a: ProductAndSilu, empty: Empty) -> ProductAndSiluResults:
    rows, width = a.x.shape[0], a.weight.shape[1]
    return ProductAndSiluResults(
        empty((rows, width), a.x.dtype), empty((rows, width - a.plain_columns), a.x.dtype)
    )


@dataclass(slots=True)
class NormAndSkip(norm.Forward):
    skip_bias: Tensor | None = None


class NormAndSkipResults(NamedTuple):
    y: Tensor
    stats: Tensor
    skip: Tensor  # x + skip_bias, to which a matrix product can add in place


def allocate_norm_and_skip(a: NormAndSkip, empty: Empty) -> NormAndSkipResults:
    return NormAndSkipResults(*norm.allocate(a, empty), skip=empty(a.x.shape, a.x.dtype))
