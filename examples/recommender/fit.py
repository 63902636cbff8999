"""Training, and leave-one-out evaluation: each user's last item is held out and ranked among all unseen."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from ..training import World
from .batch import Users, hold_out, pack

BATCH = 64
Scorer = Callable[[Users, Sequence[int]], Tensor]  # rates every item, for each history and request time


def loss(model: Any, batch: Users, world: World) -> Tensor:
    """This rank's part, scaled so that its mean over the ranks is the mean over the batch's tokens."""
    mine = world.share(batch)
    inputs = pack(*hold_out(mine), world.device)
    following = [rating.item for history in mine for rating in history[1:]]
    targets = torch.tensor(following, dtype=torch.int64, device=world.device)
    tokens = sum(len(history) - 1 for history in batch)
    return F.cross_entropy(model(*inputs), targets, reduction="sum") * (world.size / tokens)


def train(model: Any, users: Users, max_length: int, epochs: int, world: World, seed: int) -> list[float]:
    """Returns each step's loss."""
    histories = [history[:-1][-max_length - 1 :] for history in users]
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1)
    generator = torch.Generator().manual_seed(seed)
    shuffles = (torch.randperm(len(users), generator=generator) for _ in range(epochs))
    batches = (batch for order in shuffles for batch in order.split(BATCH))
    model.train()
    losses = []
    progress = tqdm(batches, total=epochs * -(-len(users) // BATCH), disable=world.rank > 0, unit="step")
    for batch in progress:
        with world.autocast():
            value = loss(model, [histories[user] for user in batch.tolist()], world)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        losses.append(value.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    model.eval()
    return losses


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
