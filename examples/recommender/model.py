"""An HSTU stack that scores the next item."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import training
from ..plain.jagged import count_up_to
from .bias import RelativeBias

EPS = 1e-6
TEMPERATURE = 0.05  # of the sampled softmax
IGNORED = -1  # the next item of a padding token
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
    negatives: int = 0  # if positive, scores are cosines, and the loss samples this many items for each token


class Cache(NamedTuple):
    keys_values: Tensor  # [layers, pages, 2, page size, heads, head size]
    times: Tensor  # [pages, page size]


class Step(NamedTuple):
    """One user's tokens that are not in the cache: ratings, then candidates as targets, then padding."""

    items: Tensor
    key_times: Tensor
    query_times: Tensor
    offsets: Tensor
    num_targets: Tensor
    num_uncached: Tensor  # how many last tokens stay out of the cache
    page_table: Tensor
    cache_lengths: Tensor

    def append(self, cache: Tensor, values: Tensor) -> None:
        torch.ops.normops.append_to_cache(
            cache, values, self.offsets, self.page_table, self.cache_lengths, self.num_uncached
        )


def sequence_of(items: Tensor, offsets: Tensor) -> Tensor:
    """For each token, its history's place in the batch."""
    return count_up_to(offsets, torch.arange(items.size(0), device=items.device)) - 1


def _last_tokens(offsets: Tensor) -> dict[str, Any]:
    """What makes a layer compute only each history's last row."""
    one_each = torch.arange(offsets.size(0), device=offsets.device)
    return dict(query_offsets=one_each, query_rows=offsets.size(0) - 1)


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

    def forward(self, x: Tensor, offsets: Tensor, times: Times, **options: Any) -> Tensor:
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
            **options,
        )

    def extend(self, x: Tensor, step: Step, keys_values: Tensor, time_cache: Tensor) -> Tensor:
        """The same for the new tokens alone. It adds their keys and values to this layer's cache."""
        ops, config = torch.ops.normops, self.config
        u, q, k, v = ops.hstu_compute_uqvk(x, *self._projection(), silu_qkv=config.paper)
        k_cache, v_cache = keys_values[:, 0], keys_values[:, 1]
        step.append(k_cache, k)
        step.append(v_cache, v)
        attn = ops.paged_hstu_mha(
            config.max_length,
            self.alpha,
            q,
            k,
            v,
            step.offsets,
            k_cache,
            v_cache,
            step.page_table,
            step.cache_lengths,
            num_targets=step.num_targets,
            time_cache=time_cache if config.relative_bias else None,
            **self._bias((step.key_times, step.query_times)),
        )
        return self._output(attn.flatten(1), u, x)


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

    def _queries(self, x: Tensor) -> Tensor:
        x = training.ops(self.config.plain).layer_norm(x, self.norm.weight, self.norm.bias, EPS)
        return F.normalize(x, eps=EPS) if self.config.negatives else x

    def _score(self, x: Tensor) -> Tensor:
        table = self.items.weight
        return F.linear(self._queries(x), F.normalize(table, eps=EPS) if self.config.negatives else table)

    def _losses(self, x: Tensor, following: Tensor) -> Tensor:
        config = self.config
        if not config.negatives:
            return F.cross_entropy(self._score(x), following, ignore_index=IGNORED, reduction="none")
        negatives = torch.randint(config.items, (x.size(0), config.negatives), device=x.device)
        return training.ops(config.plain).sampled_softmax_loss(
            self._queries(x), self.items.weight, following, negatives, TEMPERATURE, eps=EPS
        )

    def forward(
        self,
        items: Tensor,
        offsets: Tensor,
        key_times: Tensor | None = None,
        query_times: Tensor | None = None,
        last_only: bool = False,
        following: Tensor | None = None,
    ) -> Tensor:
        """Every item's score after each token, or only after each history, which must not be empty.

        Given the `following` items, it returns their losses instead: only here does FSDP gather the table.
        """
        x = self._embed_histories(items, offsets)
        read = _last_tokens(offsets) if last_only else {}
        for layer in self.layers:
            x = layer(x, offsets, (key_times, query_times), **read if layer is self.layers[-1] else {})
        return self._score(x) if following is None else self._losses(x, following)

    def extend(self, step: Step, cache: Cache) -> Tensor:
        """Every item's score after each new token. The targets all take the position after the history."""
        token = torch.arange(len(step.items), device=step.items.device)
        history = step.offsets[1] - step.num_targets
        x = self._embed(step.items, step.cache_lengths + token.minimum(history))
        step.append(cache.times, step.key_times)
        for layer, keys_values in zip(self.layers, cache.keys_values, strict=True):
            x = layer.extend(x, step, keys_values, cache.times)
        return self._score(x)
