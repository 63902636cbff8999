"""`nn.Module` wrappers to copy. They load the state dicts of torch.nn's and flash-attn's namesakes."""

from typing import Any

import torch
from torch import Tensor, nn

import torchnorm_ops  # noqa: F401


def _flat(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.flatten()


def _rows(x: Tensor, normalized_shape: tuple[int, ...]) -> Tensor:
    """The ops normalize one dimension, where torch.nn's modules may normalize several."""
    if x.shape[-len(normalized_shape) :] != normalized_shape:
        raise ValueError(f"x must end in the dimensions {list(normalized_shape)}, got {list(x.shape)}")
    return x.flatten(-len(normalized_shape))


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        rows = _rows(x, self.normalized_shape)
        return torch.ops.normops.layer_norm(rows, _flat(self.weight), _flat(self.bias), self.eps).view_as(x)


class SwishLayerNorm(nn.LayerNorm):
    """x·σ(LayerNorm(x))."""

    def forward(self, x: Tensor) -> Tensor:
        rows = _rows(x, self.normalized_shape)
        return torch.ops.normops.swish_layer_norm(
            rows, _flat(self.weight), _flat(self.bias), self.eps
        ).view_as(x)


class RMSNorm(nn.RMSNorm):
    """As in torch.nn, `eps=None` is the arithmetic's epsilon. flash-attn's default is 1e-5: pass it."""

    def forward(self, x: Tensor) -> Tensor:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if self.eps is None else self.eps
        return torch.ops.normops.rms_norm(_rows(x, self.normalized_shape), _flat(self.weight), eps).view_as(x)


class _DropoutAddNorm(nn.Module):
    op_name: str
    has_bias: bool

    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.prenorm, self.p, self.eps, self.residual_in_fp32 = prenorm, p, eps, residual_in_fp32
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty_like(self.weight)) if self.has_bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """The normalized sum, and with `prenorm` also the sum itself."""
        out, residual_out, _ = getattr(torch.ops.normops, self.op_name)(
            x0,
            residual,
            self.weight,
            self.bias,
            self.p if self.training else 0.0,
            self.eps,
            prenorm=self.prenorm,
            residual_in_fp32=self.residual_in_fp32,
        )
        return (out, residual_out) if self.prenorm else out


class DropoutAddLayerNorm(_DropoutAddNorm):
    op_name, has_bias = "dropout_add_layer_norm", True


class DropoutAddRMSNorm(_DropoutAddNorm):
    op_name, has_bias = "dropout_add_rms_norm", False
