"""Dropout, add, norm: the basic, subset and parallel forms."""

import torch
from torch import Tensor

from .. import internals
from ..meta.residual import X0_STREAM, X1_STREAM, Backward, Forward, Gradients, Results, total_dtype
from .assertions import assert_all
from .dropout import Dropout
from .rows import affine, affine_grads, arithmetic_dtype, rounded, standardize, standardize_grad


def _check_subset(name: str, subset: Tensor | None, rows: int) -> None:
    if subset is None:
        return
    if internals.is_traced(subset) or internals.is_vmapped(subset):
        index = subset.long()
        clamped = index.clamp(min=0).clamp(max=rows)
        counts = index.new_zeros(rows + 1).scatter_add(0, clamped, torch.ones_like(index))
        is_right = (counts[1:] == 1).all() & (index == clamped).all()
        return assert_all(is_right, f"{name} must hold each row's number once and otherwise 0")
    named = subset[subset != 0].sort().values.long()
    expected = torch.arange(1, rows + 1, device=subset.device)
    if len(named) != rows:
        found = f"{len(named)} nonzero entries"
    elif (named != expected).any():
        found = f"none equal to {int(expected[~torch.isin(expected, named)][0])}"
    else:
        return
    raise RuntimeError(f"{name} must hold each of 1 to {rows} once and otherwise 0, got {found}")


def _spread(rows: Tensor, subset: Tensor | None) -> Tensor:
    """Move compacted rows to their places in the stream, with zeros for the absent."""
    return rows if subset is None else torch.nn.functional.pad(rows, (0, 0, 1, 0))[subset.long()]


def _compact(stream: Tensor, subset: Tensor | None, rows: int) -> Tensor:
    """The inverse of `_spread`, and its gradient."""
    if subset is None:
        return stream
    places = torch.arange(subset.shape[0], device=subset.device)
    return stream[places.new_zeros(rows + 1).scatter(0, subset.long(), places)[1:]]


def _scale_rows(a: Forward, z: Tensor) -> Tensor:
    if a.rowscale is not None:
        return z * a.rowscale.to(z.dtype)[..., None]
    return z if a.x0_subset is None else z * a.rowscale_const


def _sum(a: Forward, drop0: Dropout, drop1: Dropout, dtype: torch.dtype) -> Tensor:
    total = _spread(affine(drop0(_scale_rows(a, a.x0.to(dtype))), a.layerscale), a.x0_subset)
    if a.x1 is not None:
        total = total + drop1(a.x1.to(dtype))
    return total if a.residual is None else total + a.residual.to(dtype)


def _as_normalized(a: Forward, total: Tensor) -> Tensor:
    return rounded(total, total_dtype(a) if a.round_sum else None)


def _as_weighted(a: Forward, xhat: Tensor) -> Tensor:
    return rounded(xhat, a.x0.dtype if a.round_before_weight else None)


def _dropouts(a: Forward, like: Tensor, second: bool) -> tuple[Dropout, Dropout]:
    seed1 = a.seed if second else None
    return Dropout(like, a.seed, a.row_ids, a.p, X0_STREAM), Dropout(like, seed1, a.row_ids, a.p, X1_STREAM)


def results(a: Forward) -> Results:
    _check_subset("x0_subset", a.x0_subset, a.x0.shape[0])
    _check_subset("out_subset", a.out_subset, a.out_numrows)
    drops = _dropouts(a, a.x0, second=a.x1 is not None)
    total = _sum(a, *drops, arithmetic_dtype(a.x0.dtype))
    normalized = _compact(_as_normalized(a, total), a.out_subset, a.out_numrows)
    xhat, stats = standardize(normalized, a.eps, a.center)
    weighted = _as_weighted(a, xhat)
    mask0, mask1 = [drop.keep() if a.return_masks else None for drop in drops]
    return Results(
        out=affine(weighted, a.weight, a.bias, a.weight_offset),
        out1=None if a.weight1 is None else affine(weighted, a.weight1, a.bias1, a.weight_offset),
        total=total.clone() if a.prenorm and total is a.x0 else total,
        mask0=mask0,
        mask1=mask1,
        stats=_spread(stats, a.out_subset),
    )


def gradients(a: Backward) -> Gradients:
    dtype = arithmetic_dtype(a.x0.dtype)
    like_x0 = a.stats.new_empty(()).expand(a.x0_shape)
    drop0, drop1 = _dropouts(a, like_x0, second=a.needs.x1 or a.x1 is not None)
    total = _as_normalized(a, _sum(a, drop0, drop1, dtype)) if a.total is None else a.total.to(dtype)
    xhat, stats = standardize(_compact(total, a.out_subset, a.out_numrows), a.eps, a.center)
    weighted = _as_weighted(a, xhat)

    dout = torch.zeros_like(xhat) if a.dout is None else a.dout.to(dtype)
    dxhat = affine(dout, a.weight, offset=a.weight_offset)
    dweight, dbias = affine_grads(dout, weighted, total.shape[-1:], a.needs.weight, a.needs.bias)
    dweight1 = dbias1 = None
    if a.weight1 is not None:
        dout1 = torch.zeros_like(xhat) if a.dout1 is None else a.dout1.to(dtype)
        dxhat = dxhat + affine(dout1, a.weight1, offset=a.weight_offset)
        dweight1, dbias1 = affine_grads(dout1, weighted, total.shape[-1:], a.needs.weight1, a.needs.bias1)
    dtotal = _spread(standardize_grad(dxhat, xhat, stats, a.center), a.out_subset)
    if a.dtotal is not None:
        dtotal = dtotal + a.dtotal.to(dtype)

    dbranch = _compact(dtotal, a.x0_subset, a.x0_shape[0])
    dlayerscale = None
    if a.needs.layerscale:
        dlayerscale = (dbranch * drop0(_scale_rows(a, a.x0.to(dtype)))).sum_to_size(total.shape[-1:])
    dscaled = drop0(affine(dbranch, a.layerscale))
    dx0, drowscale = _scale_rows(a, dscaled), (dscaled * a.x0.to(dtype)).sum(-1) if a.needs.rowscale else None
    dx1 = drop1(dtotal) if a.needs.x1 else None
    # An op's results may not share memory.
    dx0, dx1 = [dx.clone() if dx is dtotal else dx for dx in (dx0, dx1)]  # type: ignore[assignment]
    return Gradients(
        x0=dx0,
        x1=dx1,
        residual=dtotal,
        weight=dweight,
        bias=dbias,
        weight1=dweight1,
        bias1=dbias1,
        layerscale=dlayerscale,
        rowscale=drowscale,
    )
