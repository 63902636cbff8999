"""RMS norm by groups of columns, with a gate before or after it."""

import torch
from torch import Tensor

from ..library.family import family
from ..library.public import public_op
from ..library.rows import Rows
from ..library.sharding import by_rows
from ..meta import gated_rms as meta
from ..meta.common import WHOLE_ROW
from ..reference import gated_rms as reference

ROWS = Rows(per_row=("x", "gate"))
gated_rms, _ = family("_gated_rms_norm", meta, reference, kernels="rows.gated_rms", shard=by_rows(ROWS))


@public_op("gated_rms_norm", rows=ROWS)
def gated_rms_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    group_size: int = WHOLE_ROW,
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
