"""Adaptive norms, alone or after a gated residual, each with layer norm and with RMS norm."""

import torch
from torch import Tensor

from ..internals import surely
from ..library.family import family
from ..library.public import layer_and_rms_ops
from ..library.rows import Rows
from ..library.sharding import by_rows, gathered
from ..meta import modulated as meta
from ..meta.checks import broadcasts, check_allocated, check_operand, check_rows, require
from ..reference import modulated as reference
from ..reference.rows import arithmetic_dtype


def _terms_of_the_sum(a: meta.Forward) -> tuple[str, ...]:
    """Backward reads the sum in their place. Only a gate's gradient needs x too."""
    if a.residual is None:
        return ()
    return ("residual",) if a.gate is not None and a.gate.requires_grad else ("residual", "x")


ROWS = Rows(per_row=("x", "residual"), modulators=meta.MODULATORS)
modulated_norm, _ = family(
    "_modulated_norm",
    meta,
    reference,
    kernels="rows.modulated",
    shard=by_rows(ROWS),
    allocate_gradients=meta.allocate_gradients,
    unsaved=_terms_of_the_sum,
)


def _check_modulator(name: str, modulator: Tensor, x: Tensor) -> None:
    check_operand(name, modulator, x.device)
    if modulator.dim() == x.dim():
        fits = broadcasts(modulator.shape, x.shape)
    else:  # any other rank would be misread when two of the sizes of x are equal
        fits = modulator.dim() == 1 and modulator.shape[0] == x.shape[-1]
    require(
        fits,
        lambda: (
            f"{name} must have shape [{x.shape[-1]}], or have the rank of x and broadcast to "
            f"{list(x.shape)}, got {list(modulator.shape)}"
        ),
    )


def _repeats(shape: torch.Size, full: torch.Size) -> bool:
    """Whether broadcasting to the full shape would repeat any value."""
    return len(shape) < len(full) or any(
        surely(size == 1) and not surely(wanted == 1) for size, wanted in zip(shape, full, strict=True)
    )


def _depth(modulator: Tensor, x: Tensor) -> int:
    """How many of the first dimensions of x say which of the modulator's rows applies."""
    if not _repeats(modulator.shape[:-1], x.shape[:-1]):
        return x.dim() - 1
    return max((dim + 1 for dim, size in enumerate(modulator.shape[:-1]) if not surely(size == 1)), default=0)


def _at_depth(name: str, modulator: Tensor, x: Tensor, depth: int) -> Tensor:
    shape = torch.Size((*x.shape[:depth], x.shape[-1]))
    while modulator.dim() > len(shape):
        modulator = gathered(modulator, up_to=1).squeeze(-2)
    if not _repeats(modulator.shape, shape):
        return modulator
    check_allocated(name, modulator)
    # Widened, so that its gradient is summed before it is rounded.
    return gathered(modulator, up_to=1).to(arithmetic_dtype(x.dtype)).expand(shape)


def _by_row_or_group(x: Tensor, **modulators: Tensor | None) -> dict[str, Tensor]:
    """Each in one of the two shapes that the private op takes."""
    check_rows("x", x)
    given = {name: modulator for name, modulator in modulators.items() if modulator is not None}
    for name, modulator in given.items():
        _check_modulator(name, modulator, x)
    depths = {name: _depth(modulator, x) for name, modulator in given.items()}
    group_depth = max((depth for depth in depths.values() if depth < x.dim() - 1), default=0)
    return {name: _at_depth(name, given[name], x, max(depth, group_depth)) for name, depth in depths.items()}


@layer_and_rms_ops("modulated_{}_norm", rows=ROWS)
def modulated(
    center: bool,
    /,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """(norm(x)·weight + bias)·(1 + scale) + shift. The norm is LN or RMS."""
    modulators = _by_row_or_group(x, scale=scale, shift=shift)
    a = meta.Forward(x, **modulators, weight=weight, bias=bias, eps=eps, center=center, out_dtype=out_dtype)
    return modulated_norm(a).out


@layer_and_rms_ops("add_modulated_{}_norm", "(Tensor out, Tensor residual_out)", rows=ROWS)
def add_modulated(
    center: bool,
    /,
    x: Tensor,
    residual: Tensor,
    gate: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns out and s, which is rounded to the residual's dtype before it is normalized.

    s   = residual + gate·x
    out = (norm(s)·weight + bias)·(1 + scale) + shift
    """
    if residual is None:  # which the dispatcher lets pass, and the private op would take for the other form
        raise RuntimeError("residual must be a tensor, got None")
    modulators = _by_row_or_group(x, gate=gate, scale=scale, shift=shift)
    a = meta.Forward(
        x, residual, **modulators, weight=weight, bias=bias, eps=eps, center=center, out_dtype=out_dtype
    )
    results = modulated_norm(a)
    return results.out, results.total
