"""RMS norm by groups of columns, with a gate before or after it."""

from types import ModuleType

import torch
from torch import Tensor

from ..library.autograd import register_gradient
from ..library.kernel_op import KernelOp
from ..library.public import public_op
from ..library.sharding import by_rows
from ..meta import gated_rms as meta
from ..meta.common import allocate_gradients
from ..reference import gated_rms as reference


def _kernels() -> ModuleType:
    from ..kernels.rows import gated_rms

    return gated_rms


gated_rms = KernelOp(
    "_gated_rms_norm",
    meta.Forward,
    meta.Results,
    check=meta.check,
    allocate=meta.allocate,
    formula=reference.results,
    prepare=lambda a: _kernels().prepare_forward(a),
    shard=by_rows("x", "gate", statistics=("stats",)),
)
gated_rms_backward = KernelOp(
    "_gated_rms_norm_backward",
    meta.Backward,
    meta.Gradients,
    allocate=allocate_gradients,
    formula=reference.gradients,
    prepare=lambda a: _kernels().prepare_backward(a),
)
register_gradient(gated_rms, gated_rms_backward)


@public_op("gated_rms_norm")
def gated_rms_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    group_size: int = meta.WHOLE_ROW,
    norm_before_gate: bool = True,
    activation: str = "silu",
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """G(x)·w·act(gate) if `norm_before_gate`, else G(x·act(gate))·w, where w = weight + weight_offset.

    G is RMS over each run of `group_size` columns, rounded to the dtype of x if `round_before_weight`.
    """
    a = meta.Forward(
        x,
        gate,
        weight,
        eps=eps,
        group_size=group_size,
        norm_before_gate=norm_before_gate,
        activation=activation,
        weight_offset=weight_offset,
        round_before_weight=round_before_weight,
        out_dtype=out_dtype,
    )
    return gated_rms(a).y
