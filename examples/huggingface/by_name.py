"""A replacement to build by hand, for three known classes. `swap_norms` does not use it."""

from typing import Any

import torch
from torch import Tensor, nn

import torchnorm_ops  # noqa: F401

# How each family's RMS norm departs from the plain formula, by class name.
RMS_NORMS: dict[str, dict[str, Any]] = {
    "LlamaRMSNorm": {"round_before_weight": True},
    "T5LayerNorm": {"round_before_weight": True},
    "GemmaRMSNorm": {"weight_offset": 1.0},
}


class SwappedRMSNorm(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weight, self.options = original.weight, RMS_NORMS[type(original).__name__]
        self.eps = original.eps if hasattr(original, "eps") else original.variance_epsilon
        self.is_t5 = type(original).__name__ == "T5LayerNorm"

    def forward(self, x: Tensor) -> Tensor:
        if self.is_t5 and x.dtype != self.weight.dtype:
            # T5 rounds to its weight's dtype, never to that of x. In float16 its residual stream is float32.
            return torch.ops.normops.rms_norm(x, self.weight, self.eps, out_dtype=self.weight.dtype)
        return torch.ops.normops.rms_norm(x, self.weight, self.eps, **self.options)
