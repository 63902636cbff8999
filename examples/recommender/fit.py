"""Training, and leave-one-out evaluation: each user's last item is held out and ranked among all unseen."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..graphs import Padding
from ..training import World
from . import loop
from .batch import Batch, Users, hold_out, pack
from .loop import BATCH
from .model import IGNORED

Scorer = Callable[[Users, Sequence[int]], Tensor]  # rates every item, for each history and request time


def inputs(batch: Users, world: World) -> dict[str, Tensor]:
    """This rank's share. `weight` makes the mean of the ranks' losses the mean over the batch's tokens."""
    mine = world.share(batch)
    following = [rating.item for history in mine for rating in history[1:]]
    tokens = sum(len(history) - 1 for history in batch)
    return dict(
        pack(*hold_out(mine), world.device)._asdict(),
        following=torch.tensor(following, dtype=torch.int64, device=world.device),
        weight=torch.tensor(world.size / tokens, device=world.device),
    )


def loss(model: Any, following: Tensor, weight: Tensor, **batch: Tensor) -> Tensor:
    return weight * model(*Batch(**batch), following=following).sum()


def train(model: Any, users: Users, max_length: int, epochs: int, world: World, seed: int) -> list[float]:
    """Returns each step's loss."""
    histories = [history[:-1][-max_length - 1 :] for history in users]
    sizes = loop.usual_sizes(histories)
    padding = dict.fromkeys(["items", "key_times", "query_times"], Padding(sizes))
    padding["following"] = Padding(sizes, IGNORED)
    return loop.train(
        model, loss, lambda batch: inputs(batch, world), padding, histories, epochs, world, seed
    )


@torch.no_grad()
def evaluate(score: Scorer, users: Users) -> tuple[float, float]:
    """HR@10 and NDCG@10. `score` is told the held-out rating's time, and a tie counts against it."""
    ranks = []
    for start in range(0, len(users), BATCH):
        batch = users[start : start + BATCH]
        for scores, history in zip(score(*hold_out(batch)).cpu(), batch, strict=True):
            ahead = ~(scores < scores[history[-1].item])
            ahead[[rating.item for rating in history]] = False
            ranks.append(int(ahead.sum()))
    rank = torch.tensor(ranks)
    return float((rank < 10).float().mean()), float(((rank < 10) / torch.log2(rank + 2)).mean())


def popularity(users: Users, items: int) -> Scorer:
    counts = torch.bincount(pack(*hold_out(users)).items, minlength=items)
    return lambda histories, _: counts.expand(len(histories), -1)
