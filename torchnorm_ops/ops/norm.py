"""Plain norms: layer, RMS and swish."""

from types import ModuleType

import torch
from torch import Tensor

from ..library.autograd import register_gradient
from ..library.kernel_op import KernelOp
from ..library.public import public_op
from ..library.sharding import by_rows
from ..meta import norm as meta
from ..meta.common import allocate_gradients
from ..reference import norm as reference


def _kernels() -> ModuleType:
    from ..kernels.rows import norm

    return norm


norm = KernelOp(
    "_norm",
    meta.Forward,
    meta.Results,
    check=meta.check,
    allocate=meta.allocate,
    formula=reference.results,
    prepare=lambda a: _kernels().prepare_forward(a),
    shard=by_rows("x", statistics=("stats",)),
)
norm_backward = KernelOp(
    "_norm_backward",
    meta.Backward,
    meta.Gradients,
    allocate=allocate_gradients,
    formula=reference.gradients,
    prepare=lambda a: _kernels().prepare_backward(a),
)
register_gradient(norm, norm_backward)


@public_op("layer_norm")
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


@public_op("swish_layer_norm")
def swish_layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """x·σ(LN(x)·weight + bias), where σ is the logistic function."""
    return norm(meta.Forward(x, weight, bias, eps=eps, activation="swish")).y


@public_op("rms_norm")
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
