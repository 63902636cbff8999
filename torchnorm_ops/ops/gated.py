"""Norm, multiply, dropout."""

from torch import Tensor

from ..library.autograd import register_gradient
from ..library.kernel_op import RowOp
from ..library.public import public_op
from ..library.seed import draw_seed
from ..library.sharding import by_rows
from ..meta import gated as meta
from ..meta.checks import check_probability
from ..meta.common import SymInt

forward = RowOp("_gated_norm", meta.Forward, "(Tensor y, Tensor stats)", "gated.forward", by_rows("x", "u"))
backward = RowOp(
    "_gated_norm_backward",
    meta.Backward,
    "(Tensor? dx, Tensor? du, Tensor? dweight, Tensor? dbias)",
    "gated.backward",
)
register_gradient(forward, backward)


@public_op("norm_mul_dropout")
def norm_mul_dropout(
    x: Tensor, u: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dropout_ratio: float,
    training: bool, concat_ux: bool = False, group_norm: bool = False, num_heads: int = 1,
    linear_dim: int = -1, seed: SymInt | None = None, *, concat_u: bool = False, concat_x: bool = False,
    silu_u: bool = False, mul_u_activation_type: str = "none",
) -> Tensor | None:  # fmt: skip
    check_probability("dropout_ratio", dropout_ratio)
    if group_norm:
        meta.check_heads("x", x, num_heads, linear_dim)
    p = dropout_ratio if training else 0.0
    return forward(
        x, u, weight, bias, draw_seed(seed, p, x), None, p, eps, num_heads if group_norm else None,
        concat_ux or concat_u, concat_ux or concat_x, silu_u, mul_u_activation_type,
    )[0]  # fmt: skip


@public_op("layer_norm_mul_dropout")
def layer_norm_mul_dropout(
    x: Tensor, u: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dropout_ratio: float,
    training: bool, concat_ux: bool = False, seed: SymInt | None = None, *, concat_u: bool = False,
    concat_x: bool = False, silu_u: bool = False, mul_u_activation_type: str = "none",
) -> Tensor | None:  # fmt: skip
    return norm_mul_dropout(
        x, u, weight, bias, eps, dropout_ratio, training, concat_ux, seed=seed, concat_u=concat_u,
        concat_x=concat_x, silu_u=silu_u, mul_u_activation_type=mul_u_activation_type,
    )  # fmt: skip


@public_op("group_norm_mul_dropout")
def group_norm_mul_dropout(
    x: Tensor, u: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dropout_ratio: float,
    training: bool, concat_ux: bool = False, num_heads: int = 1, linear_dim: int = -1,
    seed: SymInt | None = None, *, concat_u: bool = False, concat_x: bool = False, silu_u: bool = False,
    mul_u_activation_type: str = "none",
) -> Tensor | None:  # fmt: skip
    return norm_mul_dropout(
        x, u, weight, bias, eps, dropout_ratio, training, concat_ux, True, num_heads, linear_dim, seed,
        concat_u=concat_u, concat_x=concat_x, silu_u=silu_u, mul_u_activation_type=mul_u_activation_type,
    )  # fmt: skip
