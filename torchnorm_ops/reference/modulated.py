"""Adaptive norms, alone or after a gated residual."""

import torch
from torch import Tensor

from ..meta.modulated import Backward, Forward, Gradients, Results
from .rows import affine, affine_grads, arithmetic_dtype, rounded, standardize, standardize_grad


def _for_rows(modulator: Tensor | None, rows: Tensor) -> Tensor | None:
    """With the rank of those rows, so that it broadcasts over each group."""
    while modulator is not None and modulator.dim() < rows.dim():
        modulator = modulator.unsqueeze(-2)
    return modulator


def results(a: Forward) -> Results:
    z = a.x.to(arithmetic_dtype(a.x.dtype))
    total = None
    if a.residual is not None:
        total = affine(z, _for_rows(a.gate, z)) + a.residual.to(z.dtype)
        z = rounded(total, a.residual.dtype)
    xhat, stats = standardize(z, a.eps, a.center)
    out = affine(affine(xhat, a.weight, a.bias), _for_rows(a.scale, z), _for_rows(a.shift, z), offset=1.0)
    return Results(out, total, stats)


def gradients(a: Backward) -> Gradients:
    z = (a.x if a.total is None else a.total).to(arithmetic_dtype(a.x.dtype))
    gate, scale, shift = [_for_rows(modulator, z) for modulator in (a.gate, a.scale, a.shift)]

    def summed_for(modulator: Tensor | None, terms: Tensor) -> Tensor | None:
        # With nothing to sum, `sum_to_size` would return the incoming gradient itself.
        return None if modulator is None else terms[None].sum_to_size(modulator.shape)

    xhat, stats = standardize(z, a.eps, a.center)
    dout = torch.zeros_like(z) if a.dout is None else a.dout.to(z.dtype)
    dnormed = affine(dout, scale, offset=1.0)
    dweight, dbias = affine_grads(dnormed, xhat, z.shape[-1:], a.needs.weight, a.needs.bias)
    dz = standardize_grad(affine(dnormed, a.weight), xhat, stats, a.center)
    if a.dtotal is not None:
        dz = dz + a.dtotal.to(z.dtype)
    return Gradients(
        x=affine(dz, gate),
        residual=dz.clone() if a.needs.residual and gate is None else dz,  # results may not share memory
        gate=summed_for(gate, dz * a.x.to(z.dtype)) if a.needs.gate else None,
        scale=summed_for(scale, dout * affine(xhat, a.weight, a.bias)) if a.needs.scale else None,
        shift=summed_for(shift, dout) if a.needs.shift else None,
        weight=dweight,
        bias=dbias,
    )
