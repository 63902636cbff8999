"""Forward and backward of the example models, beside their plain-PyTorch twins, under bf16 autocast."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples import gpt, plain
from examples.recommender import model as recommender

from .case import Case, Workload
from .hstu_cases import offsets_of, uniform


def step(make: Callable[[bool], nn.Module], inputs: tuple[Tensor, ...], targets: Tensor) -> Workload:
    fused, twin = make(False).cuda(), make(True).cuda()
    names, parameters = zip(*fused.named_parameters(), strict=True)

    def loss(ops: Any, *weights: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            logits = torch.func.functional_call(
                twin if ops is plain else fused, dict(zip(names, weights, strict=True)), inputs
            )
            return F.cross_entropy(logits.flatten(0, -2), targets.flatten())

    return Workload(loss, parameters, tolerance=None)  # the tests compare each model with its twin


def gpt_step() -> Workload:
    tokens = torch.randint(256, (32, 1024), device="cuda")
    return step(lambda twin: gpt.GPT(gpt.Config(768, 12, 4, 1024, plain=twin)), (tokens,), tokens)


def recommender_step() -> Workload:
    lengths = uniform(64, 1024)
    items = torch.randint(4096, (int(lengths.sum()),), device="cuda")
    return step(
        lambda twin: recommender.Recommender(recommender.Config(4096, 512, 4, 4, 1024, 0.1, plain=twin)),
        (items, offsets_of(lengths)),
        items,
    )


_PEERS = ("normops compiled", "eager", "compiled")
SUITES = {
    "models": [
        Case("GPT, 4 layers of 768, 32×1024 tokens", gpt_step, _PEERS, "wall"),
        Case("HSTU, 4 layers of 512, 64×1024 tokens", recommender_step, _PEERS, "wall"),
    ]
}
