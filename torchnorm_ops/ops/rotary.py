"""A rotary embedding of queries or keys, alone or after an RMS norm."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..internals import surely
from ..library.autocast import cast
from ..library.family import family
from ..library.public import public_op
from ..library.rows import Rows
from ..library.sharding import by_rows, gathered, splits_evenly
from ..meta import rope as rope_meta
from ..meta import rotary as meta
from ..meta.checks import INDICES, broadcasts, check_operand, require
from ..reference import rope as rope_reference
from ..reference import rotary as reference
from ..reference.rows import arithmetic_dtype

ROWS = Rows(per_row=("x",), tables=("cos", "sin"), positions="positions", by_head=True)
_BY_TOKENS = by_rows(ROWS)


def _may_split(a: Any, dim: int) -> bool:
    """By tokens, or by heads if that leaves no rank without one."""
    return (dim == a.x.dim() - 2 and splits_evenly(a.x, dim)) or _BY_TOKENS.allows(a, dim)


def _may_split_norm(a: meta.Forward, dim: int) -> bool:
    return _BY_TOKENS.allows(a, dim) if a.across_heads else _may_split(a, dim)


def _matching_dimension(a: Any, name: str, dim: int) -> int | None:
    """A weight for each head is split with the heads."""
    if dim < a.x.dim() - 2:
        return _BY_TOKENS.matching(a, name, dim)
    return 0 if name == "weight" and getattr(a, name).dim() == 2 else None


rotary_norm, _ = family(
    "_rotary_norm",
    meta,
    reference,
    kernels="rows.rotary",
    shard=replace(_BY_TOKENS, allows=_may_split_norm, matching=_matching_dimension),
    no_gradient=("positions",),
)
rotation, _ = family(
    "_rope",
    rope_meta,
    rope_reference,
    kernels="rows.rope",
    shard=replace(_BY_TOKENS, allows=_may_split, matching=_matching_dimension, statistics=()),
    allocate_gradients=rope_meta.allocate_gradients,
    no_gradient=("positions",),
    unsaved=lambda a: () if a.cos.requires_grad or a.sin.requires_grad else ("x",),
)


def _table_for_each_token(name: str, table: Tensor, x: Tensor) -> Tensor:
    check_operand(name, table, x.device)
    tokens = x.shape[:-2]
    require(
        table.dim() > 0 and broadcasts(table.shape[:-1], tokens),
        lambda: (
            f"{name} must have shape [..., rotated], and broadcast to the dimensions of x before its heads, "
            f"{list(tokens)}, got {list(table.shape)}"
        ),
    )
    if table.requires_grad and torch.is_grad_enabled():  # so that its gradient is summed unrounded
        table = cast(name, table, arithmetic_dtype(x.dtype))
    return gathered(table, up_to=1).expand(*tokens, -1)


def _for_each_token(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Expands the positions, or else the tables."""
    if positions is None:
        return _table_for_each_token("cos", cos, x), _table_for_each_token("sin", sin, x), None
    check_operand("positions", positions, x.device, INDICES)
    tokens = x.shape[:-2]
    require(
        broadcasts(positions.shape, tokens),
        lambda: (
            f"positions must broadcast to the dimensions of x before its heads, {list(tokens)}, "
            f"got {list(positions.shape)}"
        ),
    )
    return cos, sin, gathered(positions, up_to=1).unsqueeze(-1).expand(*tokens, 1)


def _by_head(weight: Tensor, heads: int, size: int) -> Tensor:
    shape = weight.shape
    if len(shape) == 1 and surely(shape[0] == size):
        return weight
    require(
        shape[0] == heads * size if len(shape) == 1 else shape == (heads, size),
        lambda: f"weight must have shape [{size}], [{heads}, {size}] or [{heads * size}], got {list(shape)}",
    )
    return gathered(weight).view(heads, size) if len(shape) == 1 else weight


@public_op("rope", rows=ROWS)
def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    half_tables: bool = False,
    positions: Tensor | None = None,
) -> Tensor:
    """x·cos + rot(x)·sin in as many columns of each head as the tables cover, and x in the others.

    rot(z) = [−second half, first half], or [−z1, z0, −z3, z2, …] if `interleaved`

    The tables have a value for each column, or each pair if `half_tables`. `positions` picks their rows.
    """
    rope_meta.check_heads(x)
    cos, sin, positions = _for_each_token(x, cos, sin, positions)
    return rotation(rope_meta.Forward(x, cos, sin, interleaved, half_tables, positions)).y


@public_op("rms_norm_rope", rows=ROWS)
def rms_norm_rope(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    interleaved: bool = False,
    across_heads: bool = False,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    half_tables: bool = False,
    positions: Tensor | None = None,
) -> Tensor:
    """`rope` of RMS(x)·(weight + weight_offset). The norm is over each head, or all if `across_heads`."""
    heads, size = rope_meta.check_heads(x)
    cos, sin, positions = _for_each_token(x, cos, sin, positions)
    a = meta.Forward(
        x,
        cos,
        sin,
        weight=None if weight is None else _by_head(weight, heads, size),
        eps=eps,
        interleaved=interleaved,
        across_heads=across_heads,
        weight_offset=weight_offset,
        round_before_weight=round_before_weight,
        half_tables=half_tables,
        positions=positions,
    )
    return rotary_norm(a).y
