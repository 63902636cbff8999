"""An HSTU stack that scores the next item."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import training
from .batch import Batch
from .bias import RelativeBias

EPS = 1e-6
KeysValues = tuple[Tensor, Tensor]
Times = tuple[Tensor | None, Tensor | None]  # the keys' and the queries'


@dataclass(frozen=True)
class Config:
    items: int
    width: int = 64
    heads: int = 2
    layers: int = 2
    max_length: int = 200  # also attention's divisor, which is fixed so that no user affects another
    dropout: float = 0.3
    recompute: bool = False
    plain: bool = False
    paper: bool = False  # the layer of the HSTU paper, in place of generative-recommenders' STULayer
    relative_bias: bool = False  # the only use of the ratings' times


@dataclass(frozen=True)
class Cache:
    offsets: Tensor
    key_times: Tensor
    layers: list[KeysValues]


def sequence_of(items: Tensor, offsets: Tensor) -> Tensor:
    """For each token, its history's place in the batch."""
    return torch.bucketize(torch.arange(items.size(0), device=items.device), offsets, right=True) - 1


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.head_size, width = config, config.width // config.heads, config.width
        self.input_norm, self.output_norm = [  # only their parameters
            nn.LayerNorm(width, elementwise_affine=not config.paper) for _ in range(2)
        ]
        self.uvqk_weight = nn.Parameter(torch.empty(width, 4 * width))
        self.uvqk_bias = None if config.paper else nn.Parameter(torch.zeros(4 * width))
        self.output_weight = nn.Parameter(torch.empty(width if config.paper else 3 * width, width))
        self.output_bias = nn.Parameter(torch.zeros(width)) if config.paper else None
        self.alpha = 1.0 if config.paper else self.head_size**-0.5
        if config.paper:
            nn.init.normal_(self.uvqk_weight, std=0.02)
        else:
            nn.init.xavier_uniform_(self.uvqk_weight)
        nn.init.xavier_uniform_(self.output_weight)
        self.relative_bias = RelativeBias(config.max_length) if config.relative_bias else None

    def _bias(self, times: Times) -> dict[str, Tensor | None]:
        return {} if self.relative_bias is None else self.relative_bias.arguments(*times)

    def _projection(self) -> tuple[Any, ...]:
        norm, size = self.input_norm, self.head_size
        return norm.weight, norm.bias, EPS, self.config.heads, size, size, self.uvqk_weight, self.uvqk_bias

    def _output(self, attn: Tensor, u: Tensor, x: Tensor) -> Tensor:
        config, norm = self.config, self.output_norm
        out = training.ops(config.plain).hstu_compute_output(
            attn,
            u,
            x,
            norm.weight,
            norm.bias,
            EPS,
            self.output_weight,
            config.heads,
            self.head_size,
            config.dropout,
            self.training,
            concat_ux=not config.paper,
            recompute_y_in_backward=config.recompute,
        )
        return out if self.output_bias is None else out + self.output_bias

    def forward(self, x: Tensor, offsets: Tensor, times: Times) -> Tensor:
        config = self.config
        return training.ops(config.plain).hstu_layer(
            x,
            offsets,
            config.max_length,
            self.input_norm.weight,
            self.input_norm.bias,
            self.uvqk_weight,
            self.uvqk_bias,
            self.output_norm.weight,
            self.output_norm.bias,
            self.output_weight,
            config.heads,
            self.head_size,
            self.head_size,
            output_bias=self.output_bias,
            alpha=self.alpha,
            norm_eps=EPS,
            dropout_ratio=config.dropout,
            training=self.training,
            concat_ux=not config.paper,
            silu_qkv=config.paper,
            recompute_normed_x=config.recompute,
            recompute_uvqk=config.recompute,
            recompute_y=config.recompute,
            **self._bias(times),
        )

    def prefill(self, x: Tensor, offsets: Tensor, times: Times) -> tuple[Tensor, KeysValues]:
        """The same in two halves, the first of which also gives the keys and values."""
        config = self.config
        results = training.ops(config.plain).hstu_preprocess_and_attention(
            x,
            *self._projection(),
            config.max_length,
            offsets,
            self.alpha,
            causal=True,
            num_targets=None,
            max_attn_len=0,
            contextual_seq_len=0,
            sort_by_length=False,
            prefill=True,
            recompute_uvqk_in_backward=config.recompute,
            recompute_normed_x_in_backward=config.recompute,
            silu_qkv=config.paper,
            **self._bias(times),
        )
        return self._output(results[1], results[0], x), (results[2], results[3])

    def extend(
        self, x: Tensor, past: KeysValues, order: Tensor, offsets: Tensor, times: Times
    ) -> tuple[Tensor, KeysValues]:
        """The new tokens alone. `order` sorts the past tokens followed by the new into their histories."""
        u, q, *new = torch.ops.normops.hstu_compute_uqvk(x, *self._projection(), silu_qkv=self.config.paper)
        k, v = [torch.cat(pair)[order] for pair in zip(past, new, strict=True)]
        attn = torch.ops.normops.delta_hstu_mha(
            self.config.max_length, self.alpha, q, k, v, offsets, **self._bias(times)
        )
        return self._output(attn.flatten(1), u, x), (k, v)


class Recommender(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.items, self.positions = [
            nn.Embedding(n, config.width) for n in (config.items, config.max_length)
        ]
        for embedding in (self.items, self.positions):
            nn.init.normal_(embedding.weight, std=0.05)
        self.layers: Any = nn.ModuleList([Layer(config) for _ in range(config.layers)])
        self.norm = nn.LayerNorm(config.width)

    def _embed(self, items: Tensor, positions: Tensor) -> Tensor:
        x = self.items(items) + self.positions(positions.clamp(max=self.config.max_length - 1))
        return F.dropout(x * self.config.width**0.5, self.config.dropout, self.training)

    def _embed_histories(self, items: Tensor, offsets: Tensor) -> Tensor:
        token = torch.arange(items.size(0), device=items.device)
        return self._embed(items, token - offsets[sequence_of(items, offsets)])

    def _score(self, x: Tensor) -> Tensor:
        x = training.ops(self.config.plain).layer_norm(x, self.norm.weight, self.norm.bias, EPS)
        return F.linear(x, self.items.weight)

    def forward(
        self,
        items: Tensor,
        offsets: Tensor,
        key_times: Tensor | None = None,
        query_times: Tensor | None = None,
        last_only: bool = False,
    ) -> Tensor:
        """Every item's score after each token, or only after each history, which must not be empty."""
        x = self._embed_histories(items, offsets)
        for layer in self.layers:
            x = layer(x, offsets, (key_times, query_times))
        return self._score(x[offsets[1:] - 1] if last_only else x)

    def prefill(self, batch: Batch) -> Cache:
        x, cache = (
            self._embed_histories(batch.items, batch.offsets),
            Cache(batch.offsets, batch.key_times, []),
        )
        for layer in self.layers:
            x, keys_values = layer.prefill(x, batch.offsets, (batch.key_times, batch.query_times))
            cache.layers.append(keys_values)
        return cache

    def extend(self, new: Batch, cache: Cache) -> tuple[Tensor, Cache]:
        """Add equally many items to each cached history, and score what follows the last. `cache` stays.

        A token's query time shapes its keys and values in later layers. So with the bias, keep the new
        cache only if the request times are those of the ratings that really came next.
        """
        counts, lengths = new.offsets.diff(), cache.offsets.diff()
        if len(counts) != len(lengths) or counts.min() < counts.max().clamp(min=1):
            raise ValueError(
                f"each of {len(lengths)} histories needs equally many items, got {counts.tolist()}"
            )
        owners = [sequence_of(part.key_times, part.offsets) for part in (cache, new)]
        order = torch.cat(owners).argsort(stable=True)
        grown = Cache(cache.offsets + new.offsets, torch.cat([cache.key_times, new.key_times])[order], [])
        token = torch.arange(len(new.items), device=new.items.device)
        x = self._embed(new.items, token + (lengths - new.offsets[:-1])[owners[1]])
        for layer, past in zip(self.layers, cache.layers, strict=True):
            x, keys_values = layer.extend(x, past, order, grown.offsets, (grown.key_times, new.query_times))
            grown.layers.append(keys_values)
        return self._score(x[new.offsets[1:] - 1]), grown
