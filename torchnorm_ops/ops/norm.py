"""Plain norms: layer, RMS and swish."""

import torch
from torch import Tensor

from ..library.autograd import register_gradient
from ..library.kernel_op import RowOp
from ..library.public import public_op
from ..library.sharding import by_rows
from ..meta import norm as meta

forward = RowOp("_norm", meta.Forward, "(Tensor y, Tensor stats)", "norm.forward", by_rows("x"))
backward = RowOp(
    "_norm_backward", meta.Backward, "(Tensor? dx, Tensor? dweight, Tensor? dbias)", "norm.backward"
)
register_gradient(forward, backward)


@public_op("layer_norm")
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor | None:
    return forward(x, weight, bias, eps, True, "none", 0.0, False, None)[0]


@public_op("swish_layer_norm")
def swish_layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor | None:
    return forward(x, weight, bias, eps, True, "swish", 0.0, False, None)[0]


@public_op("rms_norm")
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-5, *, silu: bool = False,
    weight_offset: float = 0.0, round_before_weight: bool = False, out_dtype: torch.dtype | None = None,
) -> Tensor | None:  # fmt: skip
    activation = "silu" if silu else "none"
    return forward(x, weight, None, eps, False, activation, weight_offset, round_before_weight, out_dtype)[0]
