"""Norm, multiply, dropout."""

from typing import Annotated, Any

from torch import Tensor

from ..library.family import family
from ..library.public import public_op
from ..library.rows import Rows
from ..library.seed import draw_seed
from ..library.sharding import by_rows
from ..meta import mul_dropout as meta
from ..meta.checks import check_probability
from ..meta.common import SymInt
from ..reference import mul_dropout as reference

ROWS = Rows(per_row=("x", "u"))
mul_dropout, mul_dropout_backward = family(
    "_gated_norm",
    meta,
    reference,
    kernels="rows.mul_dropout",
    shard=by_rows(ROWS),
    no_gradient=("seed", "row_ids"),
)


def set_gate(
    a: Any,
    first_input: Tensor,
    dropout_ratio: float,
    training: bool,
    concat_ux: bool,
    seed: int | None,
    *,
    concat_u: bool = False,
    concat_x: bool = False,
    silu_u: bool = False,
    mul_u_activation_type: str = "none",
) -> None:
    """Fills in the fields of a private op's arguments that say how to gate and drop."""
    check_probability("dropout_ratio", dropout_ratio)
    a.p = dropout_ratio if training else 0.0
    a.seed = draw_seed(seed, a.p, first_input)
    a.concat_u, a.concat_x = concat_ux or concat_u, concat_ux or concat_x
    a.silu_u, a.activation = silu_u, mul_u_activation_type


GateOptions = Annotated[Any, set_gate]


@public_op("norm_mul_dropout", rows=ROWS)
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
    **options: GateOptions,
) -> Tensor:
    """drop([u | x | (LN(x)·weight + bias)·act(u)]), where act is `mul_u_activation_type`.

    The u block needs `concat_u` or `concat_ux`, and is silu(u) with `silu_u`. The x block needs `concat_x` or
    `concat_ux`. With `group_norm`, each head is normalized alone, and has one weight and one bias.
    """
    a = meta.Forward(x, u, weight, bias, eps=eps)
    if group_norm:
        meta.check_heads("x", x, num_heads, linear_dim)
        a.heads = num_heads
    set_gate(a, x, dropout_ratio, training, concat_ux, seed, **options)
    return mul_dropout(a).y


@public_op("layer_norm_mul_dropout", rows=ROWS)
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
    **options: GateOptions,
) -> Tensor:
    """drop([u | x | (LN(x)·weight + bias)·act(u)]) over whole rows. See `norm_mul_dropout`."""
    a = meta.Forward(x, u, weight, bias, eps=eps)
    set_gate(a, x, dropout_ratio, training, concat_ux, seed, **options)
    return mul_dropout(a).y


@public_op("group_norm_mul_dropout", rows=ROWS)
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
    **options: GateOptions,
) -> Tensor:
    """drop([u | x | (LN(x[h])·weight[h] + bias[h])·act(u)]) for each head h. See `norm_mul_dropout`."""
    by_head: dict[str, Any] = dict(group_norm=True, num_heads=num_heads, linear_dim=linear_dim)
    return norm_mul_dropout(
        x, u, weight, bias, eps, dropout_ratio, training, concat_ux, **by_head, seed=seed, **options
    )
