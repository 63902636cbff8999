"""An RMS norm on each side of a residual sum."""

from torch import Tensor

from ..library.family import family
from ..library.public import public_op
from ..library.rows import Rows
from ..library.sharding import by_rows
from ..meta import sandwich as meta
from ..reference import sandwich as reference

ROWS = Rows(per_row=("x", "residual"), statistics=("stats", "x_stats"))
sandwich_norm, _ = family(
    "_sandwich_norm",
    meta,
    reference,
    kernels="rows.sandwich",
    shard=by_rows(ROWS),
    allocate_gradients=meta.allocate_gradients,
    unsaved=lambda a: ("residual",),
)


@public_op("sandwich_rms_norm", "(Tensor out, Tensor residual_out)", rows=ROWS)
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
