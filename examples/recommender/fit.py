"""Training, and leave-one-out evaluation: each user's last item is held out and ranked among all unseen."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from ..training import World
from .model import pack

BATCH = 64
Users = Sequence[Sequence[int]]


def loss(model: Any, batch: Users, world: World) -> Tensor:
    """This rank's part, scaled so that its mean over the ranks is the mean over the batch's tokens."""
    mine = world.share(batch)
    items, offsets = pack([history[:-1] for history in mine], world.device)
    targets, _ = pack([history[1:] for history in mine], world.device)
    tokens = sum(len(history) - 1 for history in batch)
    return F.cross_entropy(model(items, offsets), targets, reduction="sum") * (world.size / tokens)


def train(model: Any, users: Users, max_length: int, epochs: int, world: World, seed: int) -> None:
    histories = [history[:-1][-max_length - 1 :] for history in users]
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1)
    generator = torch.Generator().manual_seed(seed)
    shuffles = (torch.randperm(len(users), generator=generator) for _ in range(epochs))
    batches = (batch for order in shuffles for batch in order.split(BATCH))
    model.train()
    progress = tqdm(batches, total=epochs * -(-len(users) // BATCH), disable=world.rank > 0, unit="step")
    for batch in progress:
        with world.autocast():
            value = loss(model, [histories[user] for user in batch.tolist()], world)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        progress.set_postfix(loss=f"{value.item():.3f}", refresh=False)
    model.eval()


@torch.no_grad()
def evaluate(score: Callable[[Users], Tensor], users: Users) -> tuple[float, float]:
    """HR@10 and NDCG@10. `score` rates every item for each history; a tie counts against it."""
    ranks = []
    for start in range(0, len(users), BATCH):
        batch = users[start : start + BATCH]
        for scores, history in zip(score([history[:-1] for history in batch]).cpu(), batch, strict=True):
            ahead = ~(scores < scores[history[-1]])
            ahead[list(history)] = False
            ranks.append(int(ahead.sum()))
    rank = torch.tensor(ranks)
    return float((rank < 10).float().mean()), float(((rank < 10) / torch.log2(rank + 2)).mean())


def popularity(users: Users, items: int) -> Callable[[Users], Tensor]:
    counts = torch.bincount(pack([history[:-1] for history in users])[0], minlength=items)
    return lambda batch: counts.expand(len(batch), -1)
