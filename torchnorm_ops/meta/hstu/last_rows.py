"""An HSTU layer for each sequence's last rows. Its forward op is built from other ops, which allocate."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from torch import Tensor

from ..checks import check_at_least, check_offsets, check_shape
from ..common import Needs, PerRow, SymInt, added_in
from . import layer
from .attention import ExtrasAndQueries


@dataclass(kw_only=True)
class LayerExtras(ExtrasAndQueries):
    query_rows: SymInt = added_in((0, 6), default=0)


LayerKeywords = Annotated[Any, LayerExtras]


@dataclass(slots=True, kw_only=True)
class Forward(layer.Forward):
    query_offsets: PerRow
    query_rows: SymInt


class Results(NamedTuple):
    out: Tensor
    uq: Tensor
    silu_q: Tensor | None
    attn: Tensor
    y: Tensor
    gate_stats: Tensor
    normed_x: Tensor  # this and the rest have the rows of x
    stats: Tensor
    vk: Tensor
    silu_vk: Tensor | None


@dataclass(slots=True, kw_only=True)
class Backward(Forward):
    uq: Tensor | None  # None if it is recomputed, like the others that may be
    silu_q: Tensor | None
    normed_x: Tensor | None
    stats: Tensor
    vk: Tensor | None
    silu_vk: Tensor | None
    attn: Tensor
    y: Tensor | None
    gate_stats: Tensor
    dout: Tensor
    needs: Needs

    @property
    def needs_norm_backward(self) -> bool:
        return self.needs.x or self.needs.norm_weight or self.needs.norm_bias


def check(a: Forward) -> None:
    layer.check(a)
    layer.check_sizes(a)
    check_offsets("query_offsets", a.query_offsets, a.x.device)
    check_shape("query_offsets", a.query_offsets, a.seq_offsets.shape)
    check_at_least("query_rows", a.query_rows, 0)
