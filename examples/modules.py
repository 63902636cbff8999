"""`nn.Module` wrappers, to import or to copy.

Each loads its namesake's state dict: from torch.nn, flash-attn, generative-recommenders or TorchEasyRec.
"""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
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


class _KVCache(NamedTuple):
    """The keys and values of each sequence's first tokens. They may end in padding rows."""

    k: Tensor
    v: Tensor
    offsets: Tensor
    max_len: int
    divisor: int  # attention's, in the call that filled the cache
    history_lengths: Tensor  # in that call, with the context, whether cached or not


class STULayer(nn.Module):
    """One HSTU layer. `is_inference` and `x_lengths` are not needed, and are ignored."""

    _norm_eps = 1e-6
    _cache: _KVCache | None = None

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
        **extras: Any,
    ) -> Tensor:
        """The key ranges, the bias's arguments, `query_offsets` and `query_rows` go on to `hstu_layer`.

        With `kv_caching_lengths`, that many first tokens of each sequence replace the cache.
        """
        config = self.config
        divisor = config.scaling_seqlen if config.scaling_seqlen > 0 else max_seq_len
        num_targets = num_targets if config.target_aware else None
        mask = self._mask(x_offsets, x.size(0), num_targets)
        if kv_caching_lengths is None:
            return torch.ops.normops.hstu_layer(
                x,
                x_offsets,
                divisor,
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
                alpha=self._alpha(),
                norm_eps=self._norm_eps,
                dropout_ratio=config.output_dropout_ratio,
                training=self.training,
                group_norm=config.use_group_norm,
                recompute_normed_x=config.recompute_normed_x,
                recompute_uvqk=config.recompute_uvqk,
                recompute_y=config.recompute_y,
                **mask,
                **extras,
            )
        if not (config.causal or self._is_semi_local()):
            raise ValueError("kv_caching_lengths needs causal=True, or new tokens would change cached ones")
        for name, value in extras.items():
            if value is not None:
                raise ValueError(f"kv_caching_lengths cannot go with {name}, which cached_forward lacks")
        u, q, k, v = self._project(x)
        attn = torch.ops.normops.hstu_mha(divisor, self._alpha(), q, k, v, x_offsets, **mask)
        self._fill_cache(k, v, x_offsets, divisor, num_targets, max_kv_caching_len, kv_caching_lengths)
        return self._output(attn, u, x)

    def cached_forward(
        self,
        delta_x: Tensor,
        num_targets: Tensor | None,
        max_kv_caching_len: int = 0,
        kv_caching_lengths: Tensor | None = None,
    ) -> Tensor:
        """The rows of `forward` for new tokens that follow the cached ones, equally many in each sequence.

        `num_targets` and `kv_caching_lengths` count over the cached and the new tokens together.
        """
        ops, cache = torch.ops.normops, self._cache
        if cache is None:
            raise ValueError("the cache is empty: first call forward with kv_caching_lengths")
        batch, rows = cache.offsets.size(0) - 1, delta_x.size(0)
        new_len = rows // max(batch, 1)
        if rows != batch * new_len:
            raise ValueError(f"delta_x must have equally many rows for {batch} sequences, got {rows} in all")
        offsets = cache.offsets + new_len * torch.arange(batch + 1, device=delta_x.device)
        num_targets = num_targets if self.config.target_aware else None
        self._check_that_the_cache_holds(cache, _history_lengths(offsets, num_targets))
        # `torch.compile` recompiles for each value of a module's integer, so max_len is read only if needed.
        divisor = self.config.scaling_seqlen if self.config.scaling_seqlen > 0 else cache.max_len + new_len
        if divisor != cache.divisor:
            warnings.warn(
                "cached_forward differs from forward, because the cache was filled with another divisor than "
                "max_kv_caching_len plus the new tokens of a sequence. Set scaling_seqlen in the config.",
                stacklevel=2,
            )

        u, q, new_k, new_v = self._project(delta_x)
        k = ops.concat_2D_jagged(cache.k, new_k, cache.offsets)
        v = ops.concat_2D_jagged(cache.v, new_v, cache.offsets)
        mask = self._mask(offsets, k.size(0), num_targets)
        if self._is_semi_local():
            _, mask["key_ranges"] = ops.split_2D_jagged(mask["key_ranges"], len(cache.k), rows, cache.offsets)
        else:
            del mask["causal"]  # the op always is
        attn = ops.delta_hstu_mha(divisor, self._alpha(), q, k, v, offsets, **mask)
        if attn.requires_grad:
            attn.register_hook(_refuse_backward)
        if kv_caching_lengths is not None:
            self._fill_cache(k, v, offsets, divisor, num_targets, max_kv_caching_len, kv_caching_lengths)
        return self._output(attn, u, delta_x)

    def reset_kv_cache(self) -> None:
        self._cache = None

    def _alpha(self) -> float:
        return self.config.attn_alpha or self.config.attention_dim**-0.5

    def _is_semi_local(self) -> bool:
        return bool(self.config.sla_k1 or self.config.sla_k2)

    def _mask(self, offsets: Tensor, tokens: int, num_targets: Tensor | None) -> dict[str, Any]:
        config = self.config
        if self._is_semi_local():
            from .masks import semi_local_ranges  # so that this file serves alone without that mask

            first_keys = max(config.sla_k2, config.contextual_seq_len)
            return dict(key_ranges=semi_local_ranges(offsets, tokens, config.sla_k1, first_keys, num_targets))
        return dict(
            causal=config.causal,
            num_targets=num_targets,
            max_attn_len=config.max_attn_len or 0,
            contextual_seq_len=config.contextual_seq_len,
        )

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        norm = self._input_norm_weight, self._input_norm_bias, self._norm_eps
        sizes = self.config.num_heads, self.config.attention_dim, self.config.hidden_dim
        return torch.ops.normops.hstu_compute_uqvk(x, *norm, *sizes, self._uvqk_weight, self._uvqk_beta)

    def _output(self, attn: Tensor, u: Tensor, x: Tensor) -> Tensor:
        return torch.ops.normops.hstu_compute_output(
            attn.flatten(1),
            u,
            x,
            self._output_norm_weight,
            self._output_norm_bias,
            self._norm_eps,
            self._output_weight,
            self.config.num_heads,
            self.config.hidden_dim,
            self.config.output_dropout_ratio,
            self.training,
            concat_ux=True,
            group_norm=self.config.use_group_norm,
            recompute_y_in_backward=self.config.recompute_y,
        )

    def _fill_cache(
        self,
        k: Tensor,
        v: Tensor,
        offsets: Tensor,
        divisor: int,
        num_targets: Tensor | None,
        max_len: int,
        lengths: Tensor,
    ) -> None:
        _check_counts("kv_caching_lengths", lengths, offsets)
        if max_len < 0:
            raise ValueError(f"max_kv_caching_len must be at least 0, got {max_len}")
        max_len = max_len or max(lengths.tolist(), default=0)
        torch._assert_async(
            ((lengths >= 0) & (lengths <= offsets.diff()) & (lengths <= max_len)).all(),
            "kv_caching_lengths must be from 0 to each sequence's length, and at most max_kv_caching_len",
        )
        # The exact number of rows is on the device, so the cache takes a bound.
        rows = min(k.size(0), lengths.size(0) * max_len)
        starts, kept = torch.zeros_like(lengths), F.pad(lengths.cumsum(0), (1, 0))
        k, v = [torch.ops.normops.slice_2D_jagged(t.detach(), offsets, starts, kept, rows) for t in (k, v)]
        self._cache = _KVCache(k, v, kept, max_len, divisor, _history_lengths(offsets, num_targets))

    def _check_that_the_cache_holds(self, cache: _KVCache, history_lengths: Tensor) -> None:
        """Later layers cached what this one's mask gave, so the cached tokens' mask must not change."""
        cached, ends = cache.offsets.diff(), torch.stack([cache.history_lengths, history_lengths])
        if self._is_semi_local():
            ends = ends.minimum(cached)
        elif self.config.contextual_seq_len:
            torch._assert_async(
                ((ends[0] == ends[1]) & (ends[0] <= cached) | (cached == 0)).all(),
                "context tokens attend to the whole history, so it must be cached, and new tokens be targets",
            )
            return
        else:
            ends = (ends + 1).minimum(cached)  # the first target sees what a history token would
        torch._assert_async(
            (ends[0] == ends[1]).all(),
            "num_targets must not turn cached history into targets, or the reverse",
        )


def _refuse_backward(_: Tensor) -> None:
    raise RuntimeError("cached_forward has no backward, since the cached tokens would get no gradient")


def _check_counts(name: str, counts: Tensor, offsets: Tensor) -> None:
    if counts.shape != (offsets.size(0) - 1,):
        raise ValueError(f"{name} must have the shape [{offsets.size(0) - 1}], got {list(counts.shape)}")


def _history_lengths(offsets: Tensor, num_targets: Tensor | None) -> Tensor:
    if num_targets is None:
        return offsets.diff()
    _check_counts("num_targets", num_targets, offsets)
    return (offsets.diff() - num_targets).clamp(min=0)
