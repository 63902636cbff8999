"""Norm, multiply, dropout."""

from types import ModuleType

from torch import Tensor

from ..library.autograd import register_gradient
from ..library.kernel_op import KernelOp
from ..library.public import public_op
from ..library.seed import draw_seed
from ..library.sharding import by_rows
from ..meta import mul_dropout as meta
from ..meta.checks import check_probability
from ..meta.common import SymInt, allocate_gradients
from ..reference import mul_dropout as reference


def _kernels() -> ModuleType:
    from ..kernels.rows import mul_dropout

    return mul_dropout


gated_norm = KernelOp(
    "_gated_norm",
    meta.Forward,
    meta.Results,
    check=meta.check,
    allocate=meta.allocate,
    formula=reference.results,
    prepare=lambda a: _kernels().prepare_forward(a),
    shard=by_rows("x", "u", statistics=("stats",)),
)
gated_norm_backward = KernelOp(
    "_gated_norm_backward",
    meta.Backward,
    meta.Gradients,
    allocate=allocate_gradients,
    formula=reference.gradients,
    prepare=lambda a: _kernels().prepare_backward(a),
)
register_gradient(gated_norm, gated_norm_backward, no_gradient=("seed", "row_ids"))


@public_op("norm_mul_dropout")
def norm_mul_dropout(
    x: Tensor,
    u: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dropout_ratio: float,
    training: bool,
    concat_ux: bool = False,
    group_norm: bool = False,
    num_heads: int = 1,
    linear_dim: int = -1,
    seed: SymInt | None = None,
    *,
    concat_u: bool = False,
    concat_x: bool = False,
    silu_u: bool = False,
    mul_u_activation_type: str = "none",
) -> Tensor:
    """drop([u | x | (LN(x)·weight + bias)·act(u)]), where act is `mul_u_activation_type`.

    The u block needs `concat_u` or `concat_ux`, and is silu(u) with `silu_u`. The x block needs `concat_x` or
    `concat_ux`. With `group_norm`, each head is normalized alone, and has one weight and one bias.
    """
    check_probability("dropout_ratio", dropout_ratio)
    p = dropout_ratio if training else 0.0
    # Assigning this many fields takes less host time than passing them by keyword.
    a = meta.Forward(x, u, weight, bias)
    if group_norm:
        meta.check_heads("x", x, num_heads, linear_dim)
        a.heads = num_heads
    a.seed, a.p, a.eps = draw_seed(seed, p, x), p, eps
    a.concat_u, a.concat_x = concat_ux or concat_u, concat_ux or concat_x
    a.silu_u, a.activation = silu_u, mul_u_activation_type
    return gated_norm(a).y


@public_op("layer_norm_mul_dropout")
def layer_norm_mul_dropout(
    x: Tensor,
    u: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dropout_ratio: float,
    training: bool,
    concat_ux: bool = False,
    seed: SymInt | None = None,
    *,
    concat_u: bool = False,
    concat_x: bool = False,
    silu_u: bool = False,
    mul_u_activation_type: str = "none",
) -> Tensor:
    """drop([u | x | (LN(x)·weight + bias)·act(u)]) over whole rows. See `norm_mul_dropout`."""
    return norm_mul_dropout(
        x,
        u,
        weight,
        bias,
        eps=eps,
        dropout_ratio=dropout_ratio,
        training=training,
        concat_ux=concat_ux,
        seed=seed,
        concat_u=concat_u,
        concat_x=concat_x,
        silu_u=silu_u,
        mul_u_activation_type=mul_u_activation_type,
    )


@public_op("group_norm_mul_dropout")
def group_norm_mul_dropout(
    x: Tensor,
    u: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dropout_ratio: float,
    training: bool,
    concat_ux: bool = False,
    num_heads: int = 1,
    linear_dim: int = -1,
    seed: SymInt | None = None,
    *,
    concat_u: bool = False,
    concat_x: bool = False,
    silu_u: bool = False,
    mul_u_activation_type: str = "none",
) -> Tensor:
    """drop([u | x | (LN(x[h])·weight[h] + bias[h])·act(u)]) for each head h. See `norm_mul_dropout`."""
    return norm_mul_dropout(
        x,
        u,
        weight,
        bias,
        eps=eps,
        dropout_ratio=dropout_ratio,
        training=training,
        concat_ux=concat_ux,
        group_norm=True,
        num_heads=num_heads,
        linear_dim=linear_dim,
        seed=seed,
        concat_u=concat_u,
        concat_x=concat_x,
        silu_u=silu_u,
        mul_u_activation_type=mul_u_activation_type,
    )
