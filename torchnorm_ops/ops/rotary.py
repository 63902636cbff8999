"""RMS norm of queries or keys, followed by a rotary embedding."""

from types import ModuleType

import torch
from torch import Tensor

from ..internals import surely
from ..library.autocast import cast_argument
from ..library.autograd import register_gradient
from ..library.kernel_op import KernelOp
from ..library.public import public_op
from ..library.sharding import Rule, gathered, splits_evenly
from ..meta import rotary as meta
from ..meta.checks import broadcasts, check_operand, require
from ..meta.common import allocate_gradients
from ..reference import rotary as reference
from ..reference.rows import arithmetic_dtype


def _kernels() -> ModuleType:
    from ..kernels.rows import rotary

    return rotary


def _may_split(a: meta.Forward, dim: int) -> bool:
    """By tokens, or by heads if that leaves no rank without one."""
    heads = a.x.dim() - 2
    return dim < heads or (dim == heads and not a.across_heads and splits_evenly(a.x, dim))


def _matching_dimension(a: meta.Forward, name: str, dim: int) -> int | None:
    """The tables are split with the tokens, and a weight for each head with the heads."""
    if dim < a.x.dim() - 2:
        return None if name == "weight" else dim
    return 0 if name == "weight" and getattr(a, name).dim() == 2 else None


rotary_norm = KernelOp(
    "_rotary_norm",
    meta.Forward,
    meta.Results,
    check=meta.check,
    allocate=meta.allocate,
    formula=reference.results,
    prepare=lambda a: _kernels().prepare_forward(a),
    shard=Rule(
        ("x",),
        allows=_may_split,
        statistics=("stats",),
        matching=_matching_dimension,
    ),
)
rotary_norm_backward = KernelOp(
    "_rotary_norm_backward",
    meta.Backward,
    meta.Gradients,
    allocate=allocate_gradients,
    formula=reference.gradients,
    prepare=lambda a: _kernels().prepare_backward(a),
)
register_gradient(rotary_norm, rotary_norm_backward)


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
        table = cast_argument(name, table, arithmetic_dtype(x.dtype))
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


@public_op("rms_norm_rope")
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
