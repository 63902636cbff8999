"""The norms with float8 results."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

LARGEST = torch.finfo(torch.float8_e4m3fn).max


def _norm_fp8(
    center: bool,
    x: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    group_size: int = -1,
    power_of_two: bool = False,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor | None]:
    width, total = x.shape[-1], None if residual is None else (x + residual).to(residual.dtype)
    y = (F.layer_norm if center else F.rms_norm)((x if total is None else total).float(), (width,), eps=eps)
    if weight is not None:
        y = y * (weight.float() + weight_offset)
    if bias is not None:
        y = y + bias
    groups = (
        y.to(x.dtype).float().view(-1, width).unflatten(1, (-1, width if group_size == -1 else group_size))
    )
    scale = (groups.abs().amax(2) / LARGEST).clamp(min=1 / (LARGEST * 512))
    if power_of_two:
        scale = scale.log2().ceil().exp2()
    q = (groups / scale[..., None]).to(torch.float8_e4m3fn).view(x.shape)
    return q, scale.t().contiguous().t(), total


layer_norm_fp8 = functools.partial(_norm_fp8, True)
rms_norm_fp8 = functools.partial(_norm_fp8, False)
