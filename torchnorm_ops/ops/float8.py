"""A residual add and a norm, whose result is quantized to float8, with layer norm and with RMS norm."""

from torch import Tensor

from ..library.autograd import refuse_gradient
from ..library.family import from_kernels
from ..library.kernel_op import KernelOp
from ..library.public import layer_and_rms_ops
from ..library.rows import Rows
from ..library.sharding import as_matrix, by_rows
from ..meta import float8 as meta
from ..meta.common import WHOLE_ROW
from ..reference import float8 as reference

ROWS = Rows(per_row=("x", "residual"), statistics=(), transposed=("scale",))
float8_norm = KernelOp(
    "_float8_norm",
    meta.Forward,
    meta.Results,
    check=meta.check,
    allocate=meta.allocate,
    formula=reference.results,
    prepare=from_kernels("rows.float8.prepare_forward"),
    is_traceable=from_kernels("rows.float8.is_traceable"),
    shard=by_rows(ROWS),
)
refuse_gradient(float8_norm, meta.NO_BACKWARD)


@layer_and_rms_ops("{}_norm_fp8", "(Tensor q, Tensor scale, Tensor? residual_out)", rows=ROWS)
def norm_fp8(
    center: bool,
    /,
    x: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    group_size: int = WHOLE_ROW,
    power_of_two: bool = False,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns q, the scales as a float8 matmul takes them, and s if there is a residual.

    s     = x, or x + residual in the residual's dtype
    y     = norm(s)·(weight + weight_offset) + bias, in the dtype of x. The norm is LN or RMS.
    scale = max(max|y| / 448, 1 / (448·512)) in each group of columns, rounded up if `power_of_two`
    q     = y / scale, in float8_e4m3fn
    """
    a = meta.Forward(x, residual, weight, bias, eps, center, group_size, power_of_two, weight_offset)
    q, scale, total = float8_norm(a)
    by_group = as_matrix(scale)
    return q, by_group[0].unsqueeze(1) if group_size == WHOLE_ROW else by_group.transpose(0, 1), total
