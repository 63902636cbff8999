"""An HSTU stack that scores the next item. Histories are jagged: end to end, with their offsets."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import training

EPS = 1e-6
KeysValues = tuple[Tensor, Tensor]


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


@dataclass(frozen=True)
class Cache:
    offsets: Tensor
    layers: list[KeysValues]


def pack(histories: Sequence[Sequence[int]], device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    items = torch.tensor(
        [item for history in histories for item in history], dtype=torch.int64, device=device
    )
    return items, torch.tensor([0, *itertools.accumulate(map(len, histories))], device=device)


def sequence_of(items: Tensor, offsets: Tensor) -> Tensor:
    """For each token, its history's place in the batch."""
    return torch.bucketize(torch.arange(items.size(0), device=items.device), offsets, right=True) - 1


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.head_size, width = config, config.width // config.heads, config.width
        self.input_norm, self.output_norm = nn.LayerNorm(width), nn.LayerNorm(width)  # only their parameters
        self.uvqk_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(width, 4 * width)))
        self.uvqk_bias = nn.Parameter(torch.zeros(4 * width))
        self.output_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))

    def _projection(self) -> tuple[Any, ...]:
        norm, size = self.input_norm, self.head_size
        return norm.weight, norm.bias, EPS, self.config.heads, size, size, self.uvqk_weight, self.uvqk_bias

    def _output(self, attn: Tensor, u: Tensor, x: Tensor) -> Tensor:
        config, norm = self.config, self.output_norm
        return training.ops(config.plain).hstu_compute_output(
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
            concat_ux=True,
            recompute_y_in_backward=config.recompute,
        )

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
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
            norm_eps=EPS,
            dropout_ratio=config.dropout,
            training=self.training,
            recompute_normed_x=config.recompute,
            recompute_uvqk=config.recompute,
            recompute_y=config.recompute,
        )

    def prefill(self, x: Tensor, offsets: Tensor) -> tuple[Tensor, KeysValues]:
        """The same in two halves, the first of which also gives the keys and values."""
        config = self.config
        results = training.ops(config.plain).hstu_preprocess_and_attention(
            x,
            *self._projection(),
            config.max_length,
            offsets,
            self.head_size**-0.5,
            causal=True,
            num_targets=None,
            max_attn_len=0,
            contextual_seq_len=0,
            sort_by_length=False,
            prefill=True,
            recompute_uvqk_in_backward=config.recompute,
            recompute_normed_x_in_backward=config.recompute,
        )
        return self._output(results[1], results[0], x), (results[2], results[3])

    def extend(
        self, x: Tensor, past: KeysValues, order: Tensor, offsets: Tensor
    ) -> tuple[Tensor, KeysValues]:
        """The new tokens alone. `order` sorts the past tokens followed by the new into their histories."""
        u, q, *new = torch.ops.normops.hstu_compute_uqvk(x, *self._projection())
        k, v = [torch.cat(pair)[order] for pair in zip(past, new, strict=True)]
        attn = torch.ops.normops.delta_hstu_mha(
            self.config.max_length, self.head_size**-0.5, q, k, v, offsets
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

    def forward(self, items: Tensor, offsets: Tensor, last_only: bool = False) -> Tensor:
        """Every item's score after each token, or only after each history, which must not be empty."""
        x = self._embed_histories(items, offsets)
        for layer in self.layers:
            x = layer(x, offsets)
        return self._score(x[offsets[1:] - 1] if last_only else x)

    def prefill(self, items: Tensor, offsets: Tensor) -> Cache:
        x, cache = self._embed_histories(items, offsets), Cache(offsets, [])
        for layer in self.layers:
            x, keys_values = layer.prefill(x, offsets)
            cache.layers.append(keys_values)
        return cache

    def extend(self, new_items: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        """Add `new_items`, [batch, count], to the cached histories, and score what follows the last."""
        (batch, count), device = new_items.shape, new_items.device
        positions = cache.offsets.diff()[:, None] + torch.arange(count, device=device)
        users = torch.arange(batch + 1, device=device)
        owners = torch.cat(
            [sequence_of(cache.layers[0][0], cache.offsets), users[:-1].repeat_interleave(count)]
        )
        order, grown = owners.argsort(stable=True), Cache(cache.offsets + count * users, [])
        x = self._embed(new_items.flatten(), positions.flatten())
        for layer, past in zip(self.layers, cache.layers, strict=True):
            x, keys_values = layer.extend(x, past, order, grown.offsets)
            grown.layers.append(keys_values)
        return self._score(x[count - 1 :: count]), grown
