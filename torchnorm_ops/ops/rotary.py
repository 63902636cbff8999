"""RMS norm of queries or keys, followed by a rotary embedding."""

from dataclasses import replace

import torch
from torch import Tensor

from ..internals import surely
from ..library.autocast import cast
from ..library.family import family
from ..library.public import public_op
from ..library.rows import Rows
from ..library.sharding import by_rows, gathered, splits_evenly
from ..meta import rotary as meta
from ..meta.checks import broadcasts, check_operand, require
from ..reference import rotary as reference
from ..reference.rows import arithmetic_dtype

ROWS = Rows(per_row=("x",), tables=("cos", "sin"), by_head=True)
_BY_TOKENS = by_rows(ROWS)


def _may_split(a: meta.Forward, dim: int) -> bool:
    """By tokens, or by heads if that leaves no rank without one."""
    by_heads = dim == a.x.dim() - 2 and not a.across_heads and splits_evenly(a.x, dim)
    return by_heads or _BY_TOKENS.allows(a, dim)


def _matching_dimension(a: meta.Forward, name: str, dim: int) -> int | None:
    """A weight for each head is split with the heads."""
    if dim < a.x.dim() - 2:
        return _BY_TOKENS.matching(a, name, dim)
    return 0 if name == "weight" and getattr(a, name).dim() == 2 else None


rotary_norm, _ = family(
    "_rotary_norm",
    meta,
    reference,
    kernels="rows.rotary",
    shard=replace(_BY_TOKENS, allows=_may_split, matching=_matching_dimension),
)


def _for_each_token(name: str, table: Tensor, x: Tensor) -> Tensor:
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


def _by_head(weight: Tensor, heads: int, size: int) -> Tensor:
    shape = weight.shape
    if len(shape) == 1 and surely(shape[0] == size):
        return weight
    require(
        shape[0] == heads * size if len(shape) == 1 else shape == (heads, size),
        lambda: f"weight must have shape [{size}], [{heads}, {size}] or [{heads * size}], got {list(shape)}",
    )
    return gathered(weight).view(heads, size) if len(shape) == 1 else weight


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
) -> Tensor:
    """n·cos + rot(n)·sin in as many columns of each head as cos has, and n in the others.

    n      = RMS(x)·(weight + weight_offset), over each head of x, or over all of them if `across_heads`
    rot(z) = [−second half, first half], or [−z1, z0, −z3, z2, …] if `interleaved`
    """
    heads, size = meta.check_heads(x)
    a = meta.Forward(
        x,
        cos=_for_each_token("cos", cos, x),
        sin=_for_each_token("sin", sin, x),
        weight=None if weight is None else _by_head(weight, heads, size),
        eps=eps,
        interleaved=interleaved,
        across_heads=across_heads,
        weight_offset=weight_offset,
        round_before_weight=round_before_weight,
    )
    return rotary_norm(a).y
