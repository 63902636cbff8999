"""Forward and backward of the example models, beside their plain-PyTorch twins, under bf16 autocast.

Also a request to the recommender's server.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples import dit, gemma, gpt, plain
from examples.recommender import model as recommender
from examples.recommender.ratings import Rating
from examples.recommender.server import Request, Server

from .case import Case, Workload
from .hstu_cases import offsets_of, uniform


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def step(
    make: Callable[[bool], nn.Module],
    *batches: tuple[Tensor, ...],
    criterion: Callable[[Tensor, Tensor], Tensor] = cross_entropy,
) -> Workload:
    """Each call takes the next batch, whose first tensor is also its targets."""
    fused, twin, following = make(False).cuda(), make(True).cuda(), itertools.cycle(batches)
    names, parameters = zip(*fused.named_parameters(), strict=True)

    def loss(ops: Any, *weights: Tensor) -> Tensor:
        inputs = next(following) if len(batches) > 1 else batches[0]  # Dynamo cannot trace the cycle
        with torch.autocast("cuda", torch.bfloat16):
            out = torch.func.functional_call(
                twin if ops is plain else fused, dict(zip(names, weights, strict=True)), inputs
            )
            return criterion(out, inputs[0])

    return Workload(loss, parameters, tolerance=None)  # the tests compare each model with its twin


def gpt_step() -> Workload:
    tokens = torch.randint(256, (32, 1024), device="cuda")
    return step(lambda twin: gpt.GPT(gpt.Config(768, 12, 4, 1024, plain=twin)), (tokens,))


def dit_step() -> Workload:
    """The blocks of DiT-XL/2, on the latents of 256×256 images."""

    def make(twin: bool) -> nn.Module:
        model = dit.DiT(dit.Config(width=1152, heads=16, layers=4, patches=256, plain=twin))
        for module in model.modules():
            if isinstance(module, dit.Modulation):
                module.reset_parameters()  # closed gates would fill backward with zeros, which run faster
        return model

    patches, condition = torch.randn(128, 256, 16, device="cuda"), torch.randn(128, 1152, device="cuda")
    return step(make, (patches, condition), criterion=F.mse_loss)


def gemma_step() -> Workload:
    """The blocks of Gemma 3 4B. The vocabulary is small, or the head would outweigh so few of them."""
    sizes: Any = dict(width=2560, heads=8, kv_heads=4, head_size=256, mlp_width=10240, layers=4, context=1024)
    tokens = torch.randint(256, (8, 1024), device="cuda")
    return step(lambda twin: gemma.Gemma(gemma.Config(**sizes, plain=twin)), (tokens,))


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
        Case("DiT, 4 layers of 1152, 128×256 patches", dit_step, _PEERS, "wall"),
        Case("Gemma 3, 4 layers of 2560, 8×1024 tokens", gemma_step, _PEERS, "wall"),
        Case("HSTU, 4 layers of 512, 64×1024 tokens", lambda: recommender_step(64, 1024), _PEERS, "wall"),
        Case("HSTU, new batches of 64×1024", lambda: recommender_step(64, 1024, count=256), (), "steps"),
        Case("HSTU, new batches of 4×256", lambda: recommender_step(4, 256, count=256), (), "steps"),
    ],
    "serving": [
        Case("a request to the example, cached", lambda: recommender_request(cached=True), (), "wall"),
        Case("a request to the example, evicted", lambda: recommender_request(cached=False), (), "wall"),
    ],
}
