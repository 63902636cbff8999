"""`nn.Module` wrappers to copy.

Each loads its namesake's state dict: from torch.nn, flash-attn, generative-recommenders or TorchEasyRec.
"""

from dataclasses import dataclass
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


@dataclass
class STULayerConfig:
    """The settings of generative-recommenders, whose own config serves too, and then TorchEasyRec's."""

    embedding_dim: int
    num_heads: int
    hidden_dim: int
    attention_dim: int
    output_dropout_ratio: float = 0.3
    causal: bool = True
    target_aware: bool = True
    max_attn_len: int | None = None
    attn_alpha: float | None = None
    use_group_norm: bool = False
    recompute_normed_x: bool = True
    recompute_uvqk: bool = True
    recompute_y: bool = True
    sort_by_length: bool = True  # ignored
    contextual_seq_len: int = 0
    sla_k1: int = 0  # the semi-local mask's window. With this or the next, that mask replaces the usual one.
    sla_k2: int = 0  # its first keys
    scaling_seqlen: int = -1  # if positive, attention's divisor in place of each batch's `max_seq_len`


class STULayer(nn.Module):
    """One HSTU layer, without a cache. `is_inference` and `x_lengths` are not needed, and are ignored."""

    def __init__(self, config: STULayerConfig, is_inference: bool = False) -> None:
        super().__init__()
        # A copy, as theirs keep. It refuses another library's config with a setting that would be lost.
        self.config = config = STULayerConfig(**vars(config))
        width, heads = config.embedding_dim, config.num_heads
        attn_width = heads * config.hidden_dim
        uvqk_width = 2 * (attn_width + heads * config.attention_dim)
        norm_size = heads if config.use_group_norm else attn_width
        self._uvqk_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(width, uvqk_width)))
        self._uvqk_beta = nn.Parameter(torch.zeros(uvqk_width))
        self._input_norm_weight = nn.Parameter(torch.ones(width))
        self._input_norm_bias = nn.Parameter(torch.zeros(width))
        self._output_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * attn_width, width)))
        self._output_norm_weight = nn.Parameter(torch.ones(norm_size))
        self._output_norm_bias = nn.Parameter(torch.zeros(norm_size))

    def forward(
        self,
        x: Tensor,
        x_lengths: Tensor | None,
        x_offsets: Tensor,
        max_seq_len: int,
        num_targets: Tensor | None,
        max_kv_caching_len: int = 0,
        kv_caching_lengths: Tensor | None = None,
        **ranges_and_bias: Tensor | None,
    ) -> Tensor:
        """`key_ranges`, `position_bias` and the time arguments go on to `hstu_layer`."""
        if kv_caching_lengths is not None:
            raise ValueError("kv_caching_lengths must be None: this layer keeps no cache")
        config = self.config
        if not config.target_aware:
            num_targets = None
        if config.sla_k1 or config.sla_k2:
            from .masks import semi_local_ranges  # so that this file serves alone without that mask

            first_keys = max(config.sla_k2, config.contextual_seq_len)
            ranges = semi_local_ranges(x_offsets, x.size(0), config.sla_k1, first_keys, num_targets)
            mask: dict[str, Any] = dict(key_ranges=ranges)
        else:
            mask = dict(
                causal=config.causal,
                num_targets=num_targets,
                max_attn_len=config.max_attn_len or 0,
                contextual_seq_len=config.contextual_seq_len,
            )
        return torch.ops.normops.hstu_layer(
            x,
            x_offsets,
            config.scaling_seqlen if config.scaling_seqlen > 0 else max_seq_len,
            self._input_norm_weight,
            self._input_norm_bias,
            self._uvqk_weight,
            self._uvqk_beta,
            self._output_norm_weight,
            self._output_norm_bias,
            self._output_weight,
            config.num_heads,
            config.attention_dim,
            config.hidden_dim,
            alpha=config.attn_alpha or None,
            dropout_ratio=config.output_dropout_ratio,
            training=self.training,
            group_norm=config.use_group_norm,
            recompute_normed_x=config.recompute_normed_x,
            recompute_uvqk=config.recompute_uvqk,
            recompute_y=config.recompute_y,
            **mask,
            **ranges_and_bias,
        )
