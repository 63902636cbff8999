"""A stream of requests through the server: checked against full passes, and timed."""

import random
import statistics
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from .batch import Users, pack
from .model import Recommender
from .ratings import Rating
from .server import Request, Server

CANDIDATES = 16
VISITS = 3  # of each user


def requests(users: Users, items: int, seed: int = 0) -> Iterator[Request]:
    """The users come in random order. Each later visit brings one more rating."""
    generator, known = random.Random(seed), [0] * len(users)
    for later_visits in reversed(range(VISITS)):
        for user in generator.sample(range(len(users)), len(users)):
            end = max(len(users[user]) - later_visits, 1)
            candidates = generator.sample(range(items), min(CANDIDATES, items))
            now = users[user][end - 1].time  # a live service would read its clock
            yield Request(user, users[user][known[user] : end], candidates, now)
            known[user] = end


@torch.no_grad()
def full_passes(model: Recommender, history: list[Rating], request: Request) -> Tensor:
    """What the server must give: a pass over the history, and one more for each candidate."""
    histories = [history, *([*history, Rating(item, request.time)] for item in request.candidates)]
    return model(*pack(histories, [request.time] * len(histories), model.items.weight.device), last_only=True)


def check(model: Recommender, server: Server, stream: list[Request]) -> float:
    """Returns the largest error."""
    histories: dict[int, list[Rating]] = {}
    error = 0.0
    for request in stream:
        histories.setdefault(request.user, []).extend(request.ratings)
        scores, want = server.score(request), full_passes(model, histories[request.user], request)
        torch.testing.assert_close(scores, want, rtol=1e-3, atol=1e-3)
        error = max(error, float((scores - want).abs().max()))
    return error


def latency(server: Server, request: Request, cached: bool, repeats: int = 21) -> float:
    """The median seconds until a known user's scores are on the host, with or without that user's pages."""
    times = []
    for _ in range(repeats):
        if not cached:
            server.allocator.evict(request.user)
        start = time.perf_counter()
        server.score(request)[0].cpu()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
