"""A ranking model in the shape of DLRM-v3: one pass over a user's history scores all the candidates."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import training
from ..masks import grouped_target_ranges
from .model import EPS, Config, Layer
from .slates import CONTEXT_TOKENS, CONTEXT_VALUES, Slates


@dataclass(frozen=True)
class RankerConfig:
    items: int
    item_width: int = 64
    width: int = 64
    heads: int = 2
    layers: int = 2
    max_length: int = 256  # attention's divisor and the number of positions; it limits only the plain twin
    time_buckets: int = 2048
    dropout: float = 0.1
    plain: bool = False


class Tower(nn.Module):
    """All of the ranker but its item table, which may be sharded."""

    def __init__(self, config: RankerConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.context = nn.Embedding(CONTEXT_VALUES, config.item_width)
        self.project = nn.Linear(config.item_width, width, bias=False)  # a bias would drown the items
        self.position_weight = nn.Parameter(0.05 * torch.randn(config.max_length, width))
        self.time_weight = nn.Parameter(0.05 * torch.randn(config.time_buckets + 1, width))
        # A token's bucket is the square root of its age in minutes.
        self.time_boundaries = nn.Buffer(60 * torch.arange(1, config.time_buckets + 1) ** 2, persistent=False)
        layer = Config(
            config.items,
            width,
            config.heads,
            config.layers,
            config.max_length,
            config.dropout,
            plain=config.plain,
        )
        self.layers: Any = nn.ModuleList([Layer(layer) for _ in range(config.layers)])
        self.norm = nn.LayerNorm(width)
        self.head = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))
        nn.init.normal_(self.context.weight, std=0.05)

    def _mask(self, offsets: Tensor, tokens: int, num_targets: Tensor) -> dict[str, Any]:
        if not self.config.plain:
            return dict(num_targets=num_targets, contextual_seq_len=CONTEXT_TOKENS)
        # The plain attention takes the mask as ranges.
        contexts = torch.full_like(num_targets, CONTEXT_TOKENS)
        return dict(causal=False, key_ranges=grouped_target_ranges(offsets, tokens, contexts, num_targets))

    def forward(self, history: Tensor, candidates: Tensor, slates: Slates) -> Tensor:
        """A logit for each candidate, from the embeddings of `slates.history` and `slates.candidates`."""
        config, ops = self.config, training.ops(self.config.plain)
        users = torch.arange(slates.history_offsets.size(0), device=history.device)
        known_offsets = slates.history_offsets + CONTEXT_TOKENS * users  # of the context and history together
        offsets, num_targets = known_offsets + slates.candidate_offsets, slates.candidate_offsets.diff()

        def join(context: Tensor, history: Tensor, candidates: Tensor) -> Tensor:
            """Each user's context, history and candidates, in that order."""
            known = ops.concat_2D_jagged(context.flatten(0, 1), history, None, slates.history_offsets)
            return ops.concat_2D_jagged(known, candidates, known_offsets, slates.candidate_offsets)

        context, history, candidates = map(self.project, (self.context(slates.context), history, candidates))
        times = join(torch.zeros_like(slates.context), slates.history_times, slates.candidate_times)
        x = ops.add_position_embeddings(
            join(context, history, candidates),
            offsets,
            self.position_weight,
            alpha=config.width**0.5,
            from_end=True,
            num_targets=num_targets,
            contextual_seq_len=CONTEXT_TOKENS,
            time_weight=self.time_weight,
            time_boundaries=self.time_boundaries,
            timestamps=times,
            dropout_ratio=config.dropout,
            training=self.training,
        )
        mask = self._mask(offsets, x.size(0), num_targets)
        only_candidates = dict(query_offsets=slates.candidate_offsets, query_rows=candidates.size(0))
        for layer in self.layers:
            x = layer(x, offsets, (None, None), **mask, **only_candidates if layer is self.layers[-1] else {})
        x = ops.layer_norm(x, self.norm.weight, self.norm.bias, EPS)
        return self.head(x * candidates * config.width**0.5).squeeze(1)


class Ranker(nn.Module):
    def __init__(self, config: RankerConfig) -> None:
        super().__init__()
        self.config = config
        self.items = nn.Embedding(config.items, config.item_width)
        nn.init.normal_(self.items.weight, std=0.05)
        self.tower = Tower(config)

    @property
    def layers(self) -> nn.ModuleList:
        """What FSDP shards one at a time."""
        return self.tower.layers

    def forward(self, *tensors: Tensor) -> Tensor:
        """A logit for each candidate. It takes the tensors of `Slates`."""
        slates = Slates(*tensors)
        return self.tower(self.items(slates.history), self.items(slates.candidates), slates)
