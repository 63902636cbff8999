"""The training loop of both models. On a single GPU, it replays each step as a CUDA graph."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from ..graphs import GraphedStep, Padding, padded_sizes
from ..training import World
from .batch import Users

BATCH = 64


def usual_sizes(users: Users) -> list[int]:
    """Padded sizes around the mean number of ratings in a batch."""
    mean = min(BATCH, len(users)) * sum(map(len, users)) / len(users)
    return padded_sizes(0.6 * mean, 1.4 * mean)


def shuffled(users: Users, epochs: int, seed: int) -> Iterator[Users]:
    generator = torch.Generator().manual_seed(seed)
    for _ in range(epochs):
        for batch in torch.randperm(len(users), generator=generator).split(BATCH):
            yield [users[user] for user in batch.tolist()]


def uses_graphs(world: World) -> bool:
    return world.device.type == "cuda" and not dist.is_initialized()


def train(
    model: Any,
    loss: Callable[..., Tensor],
    inputs: Callable[[Users], dict[str, Tensor]],
    padding: Mapping[str, Padding],
    users: Users,
    epochs: int,
    world: World,
    seed: int,
) -> list[float]:
    """Minimizes `loss(model, **inputs(batch))`, which must ignore the padding. Returns each step's loss."""
    graphed = uses_graphs(world)
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=3e-3, weight_decay=0.1, capturable=graphed, fused=graphed or None
    )

    def step(**tensors: Tensor) -> Tensor:
        with world.autocast():
            value = loss(model, **tensors)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        return value.detach()

    run = GraphedStep(step, model, optimizer, padding) if graphed else step
    model.train()
    losses = []
    steps = epochs * -(-len(users) // BATCH)
    progress = tqdm(shuffled(users, epochs, seed), total=steps, disable=world.rank > 0, unit="step")
    for batch in progress:
        losses.append(run(**inputs(batch)).item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    model.eval()
    return losses
