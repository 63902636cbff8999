"""The example ranker's training step, eager and replayed as CUDA graphs, with new lengths at every step."""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from examples.graphs import GraphedStep, padded_sizes
from examples.recommender import rank
from examples.recommender.ranker import Ranker, RankerConfig
from examples.recommender.slates import CONTEXT_TOKENS, CONTEXT_VALUES, Slates

CONFIG = RankerConfig(items=2**15, item_width=256, width=512, heads=4, layers=5, max_length=8192)
CANDIDATES = 10  # the most for a user
LONGEST = CONFIG.max_length - CANDIDATES - CONTEXT_TOKENS

Inputs = dict[str, Tensor]
Step = Callable[..., Tensor]


class Load(NamedTuple):
    users: int
    median_length: int
    steps: int
    sizes: list[int]  # they cover nearly all batches: the total of fewer lengths varies more


LOADS = [Load(128, 680, 16, padded_sizes(110_000, 190_000)), Load(16, 540, 48, padded_sizes(6_000, 32_000))]


def random_batch(load: Load, device: str) -> Inputs:
    """Log-normal history lengths with σ = 1, and uniform items."""

    def below(limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape)

    def offsets(lengths: Tensor) -> Tensor:
        return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])

    history_offsets = offsets((load.median_length * torch.randn(load.users).exp()).clamp(1, LONGEST).long())
    candidate_offsets = offsets(1 + below(CANDIDATES, load.users))
    tokens, candidates, year = int(history_offsets[-1]), int(candidate_offsets[-1]), 365 * 86400
    slates = Slates(
        below(CONTEXT_VALUES, load.users, CONTEXT_TOKENS),
        below(CONFIG.items, tokens),
        torch.cat([below(year, length).sort().values for length in history_offsets.diff().tolist()]),
        history_offsets,
        below(CONFIG.items, candidates),
        torch.full((candidates,), year),
        candidate_offsets,
    )
    batch = dict(slates._asdict(), labels=below(2, candidates).float(), weight=torch.tensor(1 / candidates))
    return {name: tensor.to(device) for name, tensor in batch.items()}


def make_steps(load: Load, device: str) -> tuple[Step, GraphedStep[Tensor]]:
    model = Ranker(CONFIG).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True, capturable=True)

    def step(**inputs: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16):
            loss = rank.loss(model, **inputs)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, GraphedStep(step, model, optimizer, rank.padding(load.sizes, [load.users * CANDIDATES]))


def wall_milliseconds(step: Step, batches: list[Inputs]) -> float:
    """The mean of a step, when the host waits for the GPU only after the last."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    losses = [step(**batch) for batch in batches]
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    if not torch.stack(losses).isfinite().all():
        raise RuntimeError(f"training diverged: the losses are {torch.stack(losses).tolist()}")
    return 1e3 * seconds / len(batches)


def kernel_milliseconds(step: Step, batches: list[Inputs]) -> float:
    """The mean of a step's kernel times, added up."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        wall_milliseconds(step, batches)
    on_gpu = [e for e in trace.events() if e.device_type == DeviceType.CUDA and not e.is_user_annotation]
    return sum(event.time_range.elapsed_us() for event in on_gpu) / 1e3 / len(batches)


def time_steps(load: Load) -> tuple[Step, list[Inputs], dict[str, float]]:
    """Returns the eager step, the timed batches, and the wall times."""
    torch.cuda.empty_cache()
    eager, graphed = make_steps(load, "cuda")
    batches = [random_batch(load, "cuda") for _ in range(load.steps)]
    # Other batches compile the kernels, since a number of tokens that cuBLAS has seen is cheaper.
    wall_milliseconds(eager, [random_batch(load, "cuda") for _ in range(8)])
    torch.cuda.reset_peak_memory_stats()
    walls = {"eager": wall_milliseconds(eager, batches)}
    eager_peak, start = torch.cuda.max_memory_allocated() / 1e9, time.perf_counter()
    wall_milliseconds(graphed, batches[:2] + 2 * batches)  # the largest size, and then all that they use
    capturing = time.perf_counter() - start
    walls["replayed"] = wall_milliseconds(graphed, batches)
    torch.cuda.empty_cache()
    rows = [len(batch["history"]) for batch in batches]
    print(
        f"{load.users} users: {min(rows)} to {max(rows)} history tokens, mean {sum(rows) // len(rows)}. "
        f"{graphed.graph_count} graphs, ready in {capturing:.1f} s. "
        f"{torch.cuda.memory_reserved() / 1e9:.1f} GB reserved, against an eager peak of {eager_peak:.1f} GB."
    )
    return eager, batches, walls


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.ranker_step", description=__doc__).parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and PyTorch finds none")
    warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
    torch.manual_seed(0)
    timed = [time_steps(load) for load in LOADS]
    # The profiler comes last, because launches may stay slower after it.
    for load, (eager, batches, walls) in zip(LOADS, timed, strict=True):
        kernels = kernel_milliseconds(eager, batches)
        times = ", ".join(f"{name} {wall:.2f} ms ({wall / kernels:.2f}×)" for name, wall in walls.items())
        print(f"{load.users} users: unpadded kernels {kernels:.2f} ms, {times}")


if __name__ == "__main__":
    main()
