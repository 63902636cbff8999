"""Serving one request at a time from a paged cache."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .model import Cache, Recommender, Step
from .pages import PageAllocator
from .ratings import Rating

FEWEST_ROWS = 64


class Request(NamedTuple):
    user: int
    ratings: Sequence[Rating]  # since the user's last request
    candidates: Sequence[int]
    time: int


def in_cuda_graphs(function: Callable[[Step], Tensor], device: torch.device) -> Callable[[Step], Tensor]:
    """Captures a graph for each number of rows. It runs the first such step twice, which writes the same."""
    graphs: dict[int, tuple[torch.cuda.CUDAGraph, Step, Tensor]] = {}

    def capture(step: Step) -> tuple[torch.cuda.CUDAGraph, Step, Tensor]:
        held, graph = Step._make(tensor.to(device) for tensor in step), torch.cuda.CUDAGraph()
        function(held)  # compiles the kernels
        with torch.cuda.graph(graph):
            return graph, held, function(held)

    def replay(step: Step) -> Tensor:
        if len(step.items) not in graphs:
            graphs[len(step.items)] = capture(step)
        graph, held, result = graphs[len(step.items)]
        for target, source in zip(held, step, strict=True):
            target.copy_(source, non_blocking=True)
        graph.replay()
        return result

    return replay


def _check(name: str, values: Sequence[int], limit: int) -> None:
    for value in values:
        if not (isinstance(value, int) and 0 <= value < limit):
            raise ValueError(f"{name} must be whole numbers from 0 to {limit - 1}, got {value!r}")


class Server:
    """It keeps every history on the host, from which it computes an evicted user's tokens again."""

    def __init__(self, model: Recommender, pages: int, page_size: int = 32) -> None:
        config, weight = model.eval().config, model.items.weight
        self.allocator, self._items = PageAllocator(pages, page_size), config.items
        self._histories: dict[int, list[Rating]] = {}
        shape = (config.layers, pages, 2, page_size, config.heads, config.width // config.heads)
        self.cache = Cache(weight.new_empty(shape), weight.new_empty((pages, page_size), dtype=torch.int64))
        run = functools.partial(model.extend, cache=self.cache)
        self._run = in_cuda_graphs(run, weight.device) if weight.is_cuda else run

    @torch.no_grad()
    def score(self, request: Request) -> Tensor:
        """Every item's score after the history, and then after each candidate: [1 + candidates, items].

        A request that is refused changes nothing.
        """
        history = [*self._histories.get(request.user, ()), *request.ratings]
        if not history:
            raise ValueError(f"user {request.user} needs at least one rating")
        _check("items", [*(rating.item for rating in request.ratings), *request.candidates], self._items)
        _check("times", [*(rating.time for rating in request.ratings), request.time], 2**63)
        # The last rating's query time is the request's, and shapes its keys. So it waits for the next rating.
        lease = self.allocator.reserve(request.user, len(history) - 1)
        step = self._step(request, history[lease.cached :], lease.pages, lease.cached)
        scores = self._run(step)
        self._histories[request.user], lease.cached = history, len(history) - 1
        end = int(step.offsets[1])
        return scores[end - len(request.candidates) - 1 : end].clone()

    def _step(self, request: Request, new: list[Rating], pages: list[int], cached: int) -> Step:
        """The rows are padded to a power of two, so that few CUDA graphs serve all requests."""
        tokens = [*new, *(Rating(item, request.time) for item in request.candidates)]
        rows = max(1 << (len(tokens) - 1).bit_length(), FEWEST_ROWS)
        items, times = zip(*tokens, strict=True)

        def padded(values: Sequence[int], size: int) -> Tensor:
            return torch.tensor([*values, *[0] * (size - len(values))])

        return Step(
            items=padded(items, rows),
            key_times=padded(times, rows),
            query_times=padded([*times[1:], request.time], rows),
            offsets=torch.tensor([0, len(tokens)]),
            num_targets=torch.tensor([len(request.candidates)]),
            num_uncached=torch.tensor([1 + len(request.candidates)]),
            page_table=padded(pages, self.allocator.pages)[None],
            cache_lengths=torch.tensor([cached]),
        )
