"""Argument checks that word their errors alike for real, fake and symbolic tensors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import internals
from .common import WHOLE_ROW

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INDICES = (torch.int32, torch.int64)
MAX_WIDTH = 1 << 20


def require(condition: bool, message: Callable[[], str]) -> None:
    """Raise unless `condition`. One on sizes unknown while tracing becomes a run-time check."""
    if condition is not True:
        internals.check(condition, message)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype] = FLOATS) -> None:
    if dtype not in allowed:
        raise RuntimeError(f"{name} must be {' or '.join(map(_name, allowed))}, got {_name(dtype)}")


def check_dense(name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "a nested" if tensor.is_nested else "an MKL-DNN" if tensor.is_mkldnn else "a sparse"
        raise RuntimeError(f"{name} must be dense, got {kind} tensor") from None


def check_allocated(name: str, tensor: Tensor | None) -> None:
    """Every private op does this. A public op does it for what PyTorch reads first, which could crash."""
    if tensor is not None and internals.is_freed(tensor):
        raise RuntimeError(
            f"{name} must have memory, got a tensor whose storage has been freed, as FSDP's are between uses"
        ) from None


def check_rank(name: str, tensor: Tensor, rank: int, layout: str) -> None:
    if tensor.dim() != rank:
        raise RuntimeError(f"{name} must have shape {layout}, got {list(tensor.shape)}")


def check_rows(name: str, x: Tensor) -> int:
    """Check a row op's first input, and return its width."""
    check_dtype(name, x.dtype)
    if x.layout is not torch.strided:  # asked here to save a call
        check_dense(name, x)
    shape = x.shape
    if not shape:
        raise RuntimeError(f"{name} must have shape [..., width], got []")
    width = shape[-1]
    require(
        (width >= 1) & (width <= MAX_WIDTH),
        lambda: f"{name} must have a last dimension from 1 to {MAX_WIDTH}, got {width}",
    )
    return width


def check_operand(
    name: str, tensor: Tensor | None, device: torch.device, dtypes: Sequence[torch.dtype] = FLOATS
) -> None:
    """Check the layout, the dtype and the device of a tensor, if there is one."""
    if tensor is None:
        return
    if tensor.layout is not torch.strided:
        check_dense(name, tensor)
    check_dtype(name, tensor.dtype, dtypes)
    if tensor.device != device:
        raise RuntimeError(f"{name} must be on {device} like the first input, got {tensor.device}")


def check_table(name: str, table: Tensor, x: Tensor, rows: str) -> None:
    """A table of embeddings, as wide as the matrix x."""
    check_operand(name, table, x.device)
    check_rank(name, table, 2, f"[{rows}, D]")
    check_shape(name, table, (table.shape[0], x.shape[1]))


def check_offsets(name: str, offsets: Tensor | None, device: torch.device) -> None:
    if offsets is not None:
        check_rank(name, offsets, 1, "[batch + 1]")
        check_operand(name, offsets, device, INDICES)


def count_sequences(name: str, offsets: Tensor) -> int:
    batch = offsets.shape[0] - 1
    if (is_enough := batch >= 0) is not True:
        require(is_enough, lambda: f"the length of {name} must be at least 1, got {batch + 1}")
    return batch


def check_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    actual = tensor.shape
    # On symbolic sizes, `==` would add guards. A transform's wrapper hides the type of what it wraps.
    if type(tensor) is Tensor and not internals.transforms_active() and actual == shape:
        return
    matches = len(actual) == len(shape)
    for got, wanted in zip(actual, shape, strict=False):
        matches &= got == wanted
    require(matches, lambda: f"{name} must have shape {list(shape)}, got {list(actual)}")


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    """A condition for `require`."""
    fits = len(shape) <= len(to)
    for size, wanted in zip(reversed(shape), reversed(to), strict=False):
        if not internals.surely(size == 1):
            fits &= size == wanted
    return fits


def check_vectors(size: int, device: torch.device, **vectors: Tensor | None) -> None:
    """Check optional parameters of shape `[size]`."""
    for name, vector in vectors.items():
        if vector is not None:
            check_operand(name, vector, device)
            check_shape(name, vector, (size,))


def check_group_size(group_size: int, width: int) -> None:
    require(
        group_size == WHOLE_ROW or (group_size > 0 and width % group_size == 0),
        lambda: f"group_size must be -1 or divide the width of x, {width}, got {group_size}",
    )


def check_at_least(name: str, value: float, least: int) -> None:
    if (is_enough := value >= least) is not True:  # asked here to save a call
        require(is_enough, lambda: f"{name} must be at least {least}, got {value}")


def check_at_most(name: str, size: int, limit_name: str, limit: int) -> None:
    """An export leaves this to the op's run. As a guard, it would refuse a `Dim` of the default range."""
    if (fits := size <= limit) is True:
        return
    symbolic = fits is not False
    if symbolic and internals.building_aot_package():  # which runs no op, and checks no guard
        internals.assert_in_graph(fits, f"{name} must be at most {limit_name}")
    elif not (symbolic and torch.compiler.is_exporting()):
        require(fits, lambda: f"{name} must be at most {limit_name}, {limit}, got {size}")


def check_int32(name: str, size: int) -> None:
    """For a size that kernels count in 32 bits, up to one past its end."""
    check_at_most(name, size, "what an int32 holds", 2**31 - 2)


def check_choice(name: str, value: str, allowed: Sequence[str]) -> None:
    if value not in allowed:
        raise RuntimeError(f"{name} must be {' or '.join(map(repr, allowed))}, got {value!r}")


def check_probability(name: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise RuntimeError(f"{name} must be from 0 to 1, got {p}")


def check_seed(seed: Tensor | None, device: torch.device) -> None:
    """A decomposed export draws its seed on the device that it was traced on, which may not be this one."""
    check_operand("seed", seed, device, (torch.int64,))
