"""Plain norms: layer, RMS and swish."""

import torch
from torch import Tensor

from ..library.family import family, from_kernels
from ..library.public import public_op
from ..library.rows import Rows
from ..library.sharding import by_rows
from ..meta import norm as meta
from ..reference import norm as reference

ROWS = Rows(per_row=("x",))
norm, norm_backward = family(
    "_norm",
    meta,
    reference,
    kernels="rows.norm",
    shard=by_rows(ROWS),
    is_traceable=from_kernels("rows.norm.is_traceable"),
)


@public_op("layer_norm", rows=ROWS)
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """LN(x)·(weight + weight_offset) + bias, where LN(x) = (x − mean(x)) / sqrt(var(x) + eps) in each row."""
    return norm(meta.Forward(x, weight, bias, eps=eps, weight_offset=weight_offset, out_dtype=out_dtype)).y


@public_op("swish_layer_norm", rows=ROWS)
def swish_layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """x·σ(LN(x)·weight + bias), where σ is the logistic function."""
    return norm(meta.Forward(x, weight, bias, eps=eps, activation="swish")).y


@public_op("rms_norm", rows=ROWS)
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    silu: bool = False,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """RMS(x)·(weight + weight_offset), where RMS(x) = x / sqrt(mean(x²) + eps) over the last dimension.

    `round_before_weight` rounds RMS(x) to the dtype of x, and `silu` applies silu to the result.
    """
    a = meta.Forward(
        x,
        weight,
        eps=eps,
        center=False,
        activation="silu" if silu else "none",
        weight_offset=weight_offset,
        round_before_weight=round_before_weight,
        out_dtype=out_dtype,
    )
    return norm(a).y
