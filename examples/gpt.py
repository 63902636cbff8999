"""A small pre-norm GPT with a float32 residual stream. It learns the bytes of its own source.

Each fused op spans two blocks: it finishes one block's dropout and add, and does the next one's norm.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from . import training

EPS = 1e-5
STREAM = {"prenorm": True, "residual_in_fp32": True}


@dataclass(frozen=True)
class Config:
    width: int = 128
    heads: int = 4
    layers: int = 2
    context: int = 64
    dropout: float = 0.1
    parallel: bool = False  # attention and MLP side by side, as in GPT-J
    drop_path: float = 0.0  # the share of the batch that skips each branch
    plain: bool = False


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv, self.out = nn.Linear(config.width, 3 * config.width), nn.Linear(config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = [t.transpose(1, 2) for t in self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)]
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


def mlp(config: Config) -> nn.Module:
    return nn.Sequential(
        nn.Linear(config.width, 4 * config.width), nn.GELU(), nn.Linear(4 * config.width, config.width)
    )


class GPT(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        if config.parallel and config.drop_path:
            raise ValueError("drop_path needs sequential blocks: the parallel op has no subset form")
        self.config = config
        self.tokens, self.positions = (
            nn.Embedding(256, config.width),
            nn.Embedding(config.context, config.width),
        )
        branches = [make(config) for _ in range(config.layers) for make in (Attention, mlp)]
        # The head counts as one more branch. The norms only hold parameters.
        self.layers = nn.ModuleList([*branches, nn.Linear(config.width, 256)])
        self.norms: Any = nn.ModuleList([nn.LayerNorm(config.width) for _ in self.layers])

    def forward(self, tokens: Tensor) -> Tensor:
        """Logits for the byte after each one."""
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        ops, p = training.ops(self.config.plain), self.config.dropout if self.training else 0.0
        if self.config.parallel:
            return self._parallel(ops, x, p)
        if self.config.drop_path and self.training:
            return self._stochastic_depth(ops, x, p)
        residual = None
        for norm, branch in zip(self.norms, self.layers, strict=True):
            x, residual, _ = ops.dropout_add_layer_norm(x, residual, norm.weight, norm.bias, p, EPS, **STREAM)
            x = branch(x)
        return x

    def _parallel(self, ops: Any, x0: Tensor, p: float) -> Tensor:
        x1 = residual = None
        for i in range(0, len(self.layers) - 1, 2):
            parameters = (*self.norms[i].parameters(), *self.norms[i + 1].parameters())
            x0, x1, residual, _, _ = ops.dropout_add_layer_norm_parallel_residual(
                x0, x1, residual, *parameters, p, EPS, **STREAM
            )
            x0, x1 = self.layers[i](x0), self.layers[i + 1](x1)
        last = (*self.norms[-1].parameters(), None, None)
        return self.layers[-1](
            ops.dropout_add_layer_norm_parallel_residual(x0, x1, residual, *last, p, EPS)[0]
        )

    def _stochastic_depth(self, ops: Any, x: Tensor, p: float) -> Tensor:
        """Each branch computes only a random part of the batch. Its size is fixed, so shapes are static."""
        batch, length, _ = x.shape
        survivors = max(round(batch * (1 - self.config.drop_path)), 1)
        every_row = torch.arange(1, batch * length + 1, device=x.device).view(batch, length)
        residual, rows_in = None, every_row
        for norm, branch in zip(self.norms, self.layers, strict=True):
            rows_out, count = every_row, batch * length
            if branch is not self.layers[-1]:
                shuffled, count = every_row[torch.rand(batch, device=x.device).argsort()], survivors * length
                rows_out = shuffled.masked_fill(shuffled > count, 0)
            x, residual, _ = ops.dropout_add_layer_norm_subset(
                x,
                residual,
                norm.weight,
                norm.bias,
                p,
                EPS,
                x0_subset=rows_in,
                out_subset=rows_out,
                rowscale_const=batch / len(x),
                out_numrows=count,
                **STREAM,
            )
            x, rows_in = branch(x), rows_out
        return x


def batches(size: int, context: int) -> Iterator[Tensor]:
    text, generator = torch.tensor(list(Path(__file__).read_bytes())), torch.Generator().manual_seed(0)
    while True:
        starts = torch.randint(len(text) - context, (size, 1), generator=generator)
        yield text[starts + torch.arange(context + 1)]


def loss(model: Any, batch: Tensor) -> Tensor:
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def train(model: Any, config: Config, steps: int, world: training.World) -> list[float]:
    optimizer, curve = torch.optim.AdamW(model.parameters(), lr=2e-3), []
    progress = tqdm(range(steps), disable=world.rank > 0)
    for _, batch in zip(progress, batches(16 * world.size, config.context), strict=False):
        with world.autocast():
            value = loss(model, world.share(batch).to(world.device))
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        curve.append(value.item())
        progress.set_postfix(loss=f"{curve[-1]:.3f}", refresh=False)
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=training.whole_number(1), default=200)
    parser.add_argument("--dropout", type=training.fraction, default=0.1)
    variant = parser.add_mutually_exclusive_group()
    variant.add_argument("--parallel", action="store_true", help="attention and MLP side by side")
    variant.add_argument("--drop-path", type=training.fraction, default=0.0, help="stochastic depth")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    args = training.parse_flags(parser)

    config = Config(dropout=args.dropout, parallel=args.parallel, drop_path=args.drop_path, plain=args.plain)
    with training.join(args.device) as world:
        torch.manual_seed(args.seed)
        model = world.wrap(GPT(config), args.fsdp)
        world.seed_masks(args.seed)
        curve = train(model if args.eager else torch.compile(model), config, args.steps, world)
        world.report(f"loss {curve[0]:.3f} at the first step, {curve[-1]:.3f} at the last")


if __name__ == "__main__":
    main()
