"""Concat, split and slice for jagged batches."""

from typing import Any

from torch import Tensor

from ..library.autograd import register_gradient
from ..library.family import from_kernels
from ..library.kernel_op import KernelOp
from ..library.lowering import EMBEDDED
from ..library.public import public_op
from ..library.sharding import gathered, placing_gradient_alike
from ..meta import jagged as meta
from ..meta.checks import check_allocated, check_shape
from ..meta.common import SymInt, allocate_gradients
from ..reference import jagged as reference


def _copying_op(name: str, arguments: type, results: type, **parts: Any) -> KernelOp[Any, Any]:
    return KernelOp(
        f"_jagged_{name}",
        arguments,
        results,
        prepare=from_kernels(f"gather.jagged.prepare_{name}"),
        any_dtype=True,
        lowering=EMBEDDED.without_onnx(),
        **parts,
    )


concat = _copying_op(
    "concat",
    meta.Concat,
    meta.Moved,
    check=meta.check_concat,
    allocate=meta.allocate_concat,
    formula=reference.concat,
)
concat_backward = _copying_op(
    "concat_backward",
    meta.ConcatBackward,
    meta.ConcatGradients,
    allocate=allocate_gradients,
    formula=reference.concat_gradients,
)
register_gradient(concat, concat_backward, no_gradient=("offsets_left", "offsets_right"))

split = _copying_op(
    "split",
    meta.Split,
    meta.Halves,
    check=meta.check_split,
    allocate=meta.allocate_split,
    formula=reference.split,
)
split_backward = _copying_op(
    "split_backward",
    meta.SplitBackward,
    meta.Gradients,
    allocate=meta.allocate_split_gradient,
    formula=reference.split_gradients,
)
register_gradient(
    split, split_backward, no_gradient=("offsets_left", "offsets_right"), unsaved=lambda a: ("values",)
)

sliced = _copying_op(
    "slice",
    meta.Slice,
    meta.Moved,
    check=meta.check_slice,
    allocate=meta.allocate_slice,
    formula=reference.sliced,
)
slice_backward = _copying_op(
    "slice_backward",
    meta.SliceBackward,
    meta.Gradients,
    allocate=allocate_gradients,
    formula=reference.slice_gradients,
)
register_gradient(sliced, slice_backward, no_gradient=("offsets", "starts", "out_offsets"))


def _as_matrix(name: str, values: Tensor) -> Tensor:
    if (rank := values.dim()) == 2:
        return values
    if rank == 0:
        raise RuntimeError(f"{name} must have shape [T, ...], got []")
    check_allocated(name, values)
    return values.unsqueeze(1) if rank == 1 else gathered(values).flatten(1)


def _with_rows_like(values: Tensor, matrix: Tensor) -> Tensor:
    if values.dim() == 2:
        return matrix
    return placing_gradient_alike(matrix.view(matrix.shape[0], *values.shape[1:]))


@public_op("concat_2D_jagged")
def concat_2D_jagged(
    values_left: Tensor,
    values_right: Tensor,
    offsets_left: Tensor | None = None,
    offsets_right: Tensor | None = None,
) -> Tensor:
    """out[b] = [left[b], right[b]] for each sequence b, and then the padding of both, as zeros."""
    left, right = _as_matrix("values_left", values_left), _as_matrix("values_right", values_right)
    left_rows, right_rows = left.shape[0], right.shape[0]
    if left is not values_left or right is not values_right:
        check_shape("values_right", values_right, (right_rows, *values_left.shape[1:]))
    a = meta.Concat(
        left,
        right,
        offsets_left=offsets_left,
        offsets_right=offsets_right,
        left_rows=left_rows,
        right_rows=right_rows,
        joined_rows=left_rows + right_rows,
    )
    return _with_rows_like(values_left, concat(a).out)


@public_op("split_2D_jagged", "(Tensor left, Tensor right)")
def split_2D_jagged(
    values: Tensor,
    total_len_left: SymInt,
    total_len_right: SymInt,
    offsets_left: Tensor | None = None,
    offsets_right: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """[left[b], right[b]] = values[b] for each sequence b: the inverse of `concat_2D_jagged`."""
    a = meta.Split(
        _as_matrix("values", values),
        offsets_left=offsets_left,
        offsets_right=offsets_right,
        left_rows=total_len_left,
        right_rows=total_len_right,
        joined_rows=values.shape[0],
    )
    left, right = split(a)
    return _with_rows_like(values, left), _with_rows_like(values, right)


@public_op("slice_2D_jagged")
def slice_2D_jagged(
    values: Tensor, offsets: Tensor, starts: Tensor, out_offsets: Tensor, total_len: SymInt
) -> Tensor:
    """out[b] = values[b][starts[b]:][:n] for each sequence b, where `out_offsets` gives the length n."""
    if starts is None:  # which the dispatcher lets pass, and the private op would take for the last rows
        raise RuntimeError("starts must be a tensor, got None")
    a = meta.Slice(
        _as_matrix("values", values),
        offsets=offsets,
        starts=starts,
        out_offsets=out_offsets,
        rows=values.shape[0],
        out_rows=total_len,
    )
    return _with_rows_like(values, sliced(a).out)
