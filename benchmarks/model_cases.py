"""Forward and backward of the example models, beside their plain-PyTorch twins, under bf16 autocast.

Also a request to the recommender's server.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples import gpt, plain
from examples.recommender import model as recommender
from examples.recommender.ratings import Rating
from examples.recommender.server import Request, Server

from .case import Case, Workload
from .hstu_cases import offsets_of, uniform


def step(make: Callable[[bool], nn.Module], *batches: tuple[Tensor, ...]) -> Workload:
    """Each call takes the next batch, whose first tensor is also its targets."""
    fused, twin, following = make(False).cuda(), make(True).cuda(), itertools.cycle(batches)
    names, parameters = zip(*fused.named_parameters(), strict=True)

    def loss(ops: Any, *weights: Tensor) -> Tensor:
        inputs = next(following) if len(batches) > 1 else batches[0]  # Dynamo cannot trace the cycle
        with torch.autocast("cuda", torch.bfloat16):
            logits = torch.func.functional_call(
                twin if ops is plain else fused, dict(zip(names, weights, strict=True)), inputs
            )
            return F.cross_entropy(logits.flatten(0, -2), inputs[0].flatten())

    return Workload(loss, parameters, tolerance=None)  # the tests compare each model with its twin


def gpt_step() -> Workload:
    tokens = torch.randint(256, (32, 1024), device="cuda")
    return step(lambda twin: gpt.GPT(gpt.Config(768, 12, 4, 1024, plain=twin)), (tokens,))


def recommender_step(batch: int, longest: int, count: int = 1) -> Workload:
    """With enough batches none comes twice, which matters: a new number of tokens costs cuBLAS a search."""
    batches = [
        (torch.randint(4096, (int(lengths.sum()),), device="cuda"), offsets_of(lengths))
        for lengths in uniform(count * batch, longest).split(batch)
    ]
    return step(
        lambda twin: recommender.Recommender(recommender.Config(4096, 512, 4, 4, longest, 0.1, plain=twin)),
        *batches,
    )


def recommender_request(cached: bool) -> Workload:
    """One more rating and 256 candidates, for a user who has 8,192 ratings at first."""
    model = recommender.Recommender(recommender.Config(4096, 512, 4, 4, 8192)).to("cuda", torch.bfloat16)
    server, history = Server(model, pages=300), [Rating(n % 4096, n) for n in range(8192)]
    server.score(Request(0, history, [], time=8192))

    def request(*_: Any) -> Tensor:
        if not cached:
            server.allocator.evict(0)
        return server.score(Request(0, history[-1:], range(256), time=8192))

    return Workload(request, [model.items.weight], trains=False, tolerance=None)


_PEERS = ("normops compiled", "eager", "compiled")
SUITES = {
    "models": [
        Case("GPT, 4 layers of 768, 32×1024 tokens", gpt_step, _PEERS, "wall"),
        Case("HSTU, 4 layers of 512, 64×1024 tokens", lambda: recommender_step(64, 1024), _PEERS, "wall"),
        Case("HSTU, new batches of 64×1024", lambda: recommender_step(64, 1024, count=256), (), "steps"),
        Case("HSTU, new batches of 4×256", lambda: recommender_step(4, 256, count=256), (), "steps"),
    ],
    "serving": [
        Case("a request to the example, cached", lambda: recommender_request(cached=True), (), "wall"),
        Case("a request to the example, evicted", lambda: recommender_request(cached=False), (), "wall"),
    ],
}
