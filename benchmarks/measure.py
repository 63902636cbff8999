"""The clocks. docs/performance.md explains the method. All times are in microseconds."""

import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

Work = Callable[[], Any]


def event_time(work: Work, repeats: int = 25) -> float:
    """The median GPU time, with the calls queued back to back."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for _ in range(3):
        work()
    events[0].record()
    for event in events[1:]:
        work()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events)) * 1e3


def _make_room() -> None:
    """A graph allocates from a pool of its own, and cannot free other memory while it is captured."""
    free, total = torch.cuda.mem_get_info()
    if free < 0.35 * total:
        torch.cuda.empty_cache()
        time.sleep(0.5)  # memory-bound kernels run slower for a while after a large release


def _captured(work: Work, calls: int) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
        stream.synchronize()
        _make_room()
        graph.capture_begin()
        for _ in range(calls):
            work()
        graph.capture_end()
    torch.cuda.synchronize()
    return graph


def graph_time(work: Work, calls: int = 1) -> float:
    """GPU time with the host out of the way. A kernel shorter than a graph's launch needs several `calls`."""
    return event_time(_captured(work, calls).replay) / calls


def sustained_time(work: Work, seconds: float = 0.6) -> float:
    """The mean GPU time in the second half of a long loop, by when the power limit has lowered the clock."""
    graph = _captured(work, calls=1)
    half = math.ceil(seconds / 2 * 1e6 / event_time(graph.replay, repeats=3))
    middle, end = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    for event in (middle, end):
        for _ in range(half):
            graph.replay()
        event.record()
    torch.cuda.synchronize()
    return middle.elapsed_time(end) * 1e3 / half


def sustained_wall_time(work: Work, seconds: float = 1.2) -> float:
    """As `sustained_time`, but with the host's share, since it captures no CUDA graph."""
    half = math.ceil(seconds / 2 * 1e6 / min(wall_time(work, repeats=1) for _ in range(2)))
    return [wall_time(work, calls=half, repeats=1) for _ in range(2)][1]


def wall_time(work: Work, calls: int = 1, repeats: int = 15) -> float:
    """The median time that a caller waits."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times)


def copy_bandwidth() -> float:
    """Bytes read and written in a microsecond by a large copy. Inside a graph the copy is slower."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / event_time(lambda: target.copy_(source))


def peak_megabytes(work: Work) -> float:
    """The most GPU memory that the work holds at once, beyond what was there before."""
    # Autograd's thread lets go of a backward's gradients some time later, which would lower the figure.
    with torch.autograd.set_multithreading_enabled(False):
        work()  # cuBLAS also makes its workspace once
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
    return (torch.cuda.max_memory_allocated() - before) / 1e6
