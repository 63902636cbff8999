"""Training and evaluating the ranker, which must tell a user's next items from random ones."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..graphs import Padding
from ..training import World
from . import loop
from .batch import Users, hold_out
from .ratings import Rating
from .slates import Slates, pack_slates

HISTORY = 200  # the most recent ratings that the ranker sees
POSITIVES = 8  # the most next items in a slate
NEGATIVES = 24
IGNORED = -1  # the label of padding


class Example(NamedTuple):
    history: Sequence[Rating]
    slate: list[int]
    time: int
    labels: list[bool]


def draw(users: Users, items: int, generator: random.Random) -> list[Example]:
    """Cuts each history at a random rating. The items from there on are the slate's positives."""
    examples = []
    for ratings in users:
        cut = generator.randrange(1, len(ratings))
        following = [rating.item for rating in ratings[cut : cut + POSITIVES]]
        slate = following + generator.choices(range(items), k=NEGATIVES)
        labels = [item in following for item in slate]
        examples.append(Example(ratings[:cut][-HISTORY:], slate, ratings[cut].time, labels))
    return examples


def inputs(examples: list[Example], world: World) -> dict[str, Tensor]:
    """This rank's share. `weight` makes the mean of the ranks' losses the mean over all the candidates."""
    mine = world.share(examples)
    slates = pack_slates(
        [e.history for e in mine], [e.slate for e in mine], [e.time for e in mine], world.device
    )
    return dict(
        slates._asdict(),
        labels=torch.tensor([float(label) for e in mine for label in e.labels], device=world.device),
        weight=torch.tensor(world.size / sum(len(e.slate) for e in examples), device=world.device),
    )


def loss(model: Any, labels: Tensor, weight: Tensor, **slates: Tensor) -> Tensor:
    logits = model(*Slates(**slates)).float()
    return weight * F.binary_cross_entropy_with_logits(logits, labels, labels != IGNORED, reduction="sum")


def padding(history_sizes: list[int], candidate_sizes: list[int]) -> dict[str, Padding]:
    return dict(
        history=Padding(history_sizes),
        history_times=Padding(history_sizes),
        candidates=Padding(candidate_sizes),
        candidate_times=Padding(candidate_sizes),
        labels=Padding(candidate_sizes, IGNORED),
    )


def train(model: Any, users: Users, items: int, epochs: int, world: World, seed: int) -> list[float]:
    """Returns each step's loss."""
    known, generator = hold_out(users)[0], random.Random(seed)
    typical = [ratings[: len(ratings) // 2][-HISTORY:] for ratings in known]
    sizes = padding(loop.usual_sizes(typical), [loop.BATCH * (POSITIVES + NEGATIVES)])
    return loop.train(
        model,
        loss,
        lambda batch: inputs(draw(batch, items, generator), world),
        sizes,
        known,
        epochs,
        world,
        seed,
    )


@torch.no_grad()
def evaluate(model: Any, users: Users, items: int, device: torch.device) -> float:
    """The AUC: how often a user's held-out item scores above a random item. A tie counts as half."""
    generator, wins = random.Random(0), []
    for start in range(0, len(users), loop.BATCH):
        batch = users[start : start + loop.BATCH]
        histories, times = hold_out(batch)
        slates = [[ratings[-1].item, *generator.choices(range(items), k=NEGATIVES)] for ratings in batch]
        recent = [history[-HISTORY:] for history in histories]
        logits = model(*pack_slates(recent, slates, times, device)).view(len(batch), -1)
        wins.append((1 + (logits[:, :1] - logits[:, 1:]).sign()) / 2)
    return float(torch.cat(wins).mean())
