"""An RMS norm on each side of a residual sum."""

from dataclasses import replace
from types import ModuleType

from torch import Tensor

from ..library.autograd import register_gradient
from ..library.kernel_op import KernelOp
from ..library.public import public_op
from ..library.sharding import by_rows
from ..meta import sandwich as meta
from ..reference import sandwich as reference


def _kernels() -> ModuleType:
    from ..kernels.rows import sandwich

    return sandwich


def _without_residual(a: meta.Forward, results: meta.Results) -> tuple[meta.Forward, meta.Results]:
    return replace(a, residual=a.residual.new_empty(0)), results


sandwich_norm = KernelOp(
    "_sandwich_norm",
    meta.Forward,
    meta.Results,
    check=meta.check,
    allocate=meta.allocate,
    formula=reference.results,
    prepare=lambda a: _kernels().prepare_forward(a),
    shard=by_rows("x", "residual", statistics=("stats", "x_stats")),
)
sandwich_norm_backward = KernelOp(
    "_sandwich_norm_backward",
    meta.Backward,
    meta.Gradients,
    allocate=meta.allocate_gradients,
    formula=reference.gradients,
    prepare=lambda a: _kernels().prepare_backward(a),
)
register_gradient(sandwich_norm, sandwich_norm_backward, amend_saved=_without_residual)


@public_op("sandwich_rms_norm", "(Tensor out, Tensor residual_out)")
def sandwich_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight0: Tensor | None,
    weight1: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns out and s. The first norm is rounded to the dtype of x, and s to that of the residual.

    s   = residual + RMS(x)·(weight0 + weight_offset)
    out = RMS(s)·(weight1 + weight_offset)
    """
    a = meta.Forward(
        x,
        residual,
        weight0,
        weight1,
        eps=eps,
        weight_offset=weight_offset,
        round_before_weight=round_before_weight,
    )
    results = sandwich_norm(a)
    return results.out, results.total
