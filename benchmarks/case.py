"""What a benchmark case is, and how one is checked and timed."""

import dataclasses
import functools
import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import torchnorm_ops  # noqa: F401
from examples import plain

from . import liger, measure

BARE = "matmuls alone"  # the contender that runs a workload's `bare` in its place
CLOCKS: dict[str, Callable[[measure.Work], float]] = {
    "graph": measure.graph_time,
    "short graph": functools.partial(measure.graph_time, calls=20),
    "sustained": measure.sustained_time,
    "host": functools.partial(measure.wall_time, calls=200, repeats=5),
    "steps": functools.partial(measure.wall_time, calls=20, repeats=5),
    "wall": measure.wall_time,
}


@dataclass(frozen=True)
class Workload:
    call: Callable[..., Any]  # takes a namespace of ops, then the inputs
    inputs: Sequence[Tensor]
    bytes_moved: tuple[int, int] | None = None  # the least that forward and backward must read and write
    flops: int | None = None  # of the forward; the backward counts 2.5 times as many
    trains: bool = True
    tolerance: float | None = 1.0  # on the error against float64, in units of the dtype's epsilon
    precision: str = "highest"  # of float32 matrix products
    row_counts: Sequence[int] = ()  # if any, calls cycle through these as their number of rows
    bare: "Workload | None" = None  # the same matmuls in cuBLAS, with nothing between them


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable[[], Workload]
    peers: tuple[str, ...] = ("eager", "compiled")
    clock: str = "graph"
    series: tuple[str, int] | None = None  # its line and place in a plot
    rounds: int = 1  # in which the contenders take turns, so that a drift of the machine hits all alike

    @property
    def contenders(self) -> list[str]:
        return ["normops", *(peer for peer in self.peers if peer != "Liger" or liger.INSTALLED)]


def _tensors(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else [result for result in results if result is not None]


def _cotangent(result: Tensor) -> Tensor:
    """In the result's dtype and memory format, with values that depend on neither."""
    values = torch.randn(result.shape, dtype=torch.bfloat16, device=result.device)
    return torch.empty_like(result).copy_(values)


def prepare(workload: Workload, contender: str) -> tuple[measure.Work, measure.Work]:
    """The forward, and the forward with its backward. Both have run once."""
    if contender == BARE and workload.bare:
        workload = workload.bare
    torch.set_float32_matmul_precision(workload.precision)
    ops = torch.ops.normops if contender.startswith("normops") else liger if contender == "Liger" else plain

    def function(*inputs: Tensor) -> list[Tensor]:
        return _tensors(workload.call(ops, *inputs))

    if contender.endswith("compiled"):
        torch.compiler.reset()
        # Inductor must choose among its kernels in the timed run, when it has the GPU to itself.
        options: Any = {"autotune_local_cache": False}
        function = torch.compile(function, fullgraph=True, dynamic=False, options=options)  # type: ignore[assignment]
    inputs = [tensor.detach().requires_grad_(workload.trains) for tensor in workload.inputs]
    torch.manual_seed(0)
    cotangents = [_cotangent(result) for result in function(*inputs)]

    def first_rows(tensors: list[Tensor], rows: int) -> list[Tensor]:
        return [
            t.detach()[:rows].requires_grad_(t.requires_grad) if t.shape[:-1] == inputs[0].shape[:-1] else t
            for t in tensors
        ]

    resized = [(first_rows(inputs, rows), first_rows(cotangents, rows)) for rows in workload.row_counts]
    batches = itertools.cycle(resized or [(inputs, cotangents)])

    def forward() -> list[Tensor]:
        inputs, _ = next(batches)
        return function(*inputs)

    def both() -> list[Tensor]:
        inputs, cotangents = next(batches)
        results = function(*inputs)
        grads = torch.autograd.grad(results, inputs, cotangents) if workload.trains else ()
        return [*(result.detach() for result in results), *grads]

    both()
    return forward, both


def error_against_float64(workload: Workload) -> float | None:
    """The worst relative error of a result or gradient. Raises if it is more than rounding explains."""
    if workload.tolerance is None:
        return None
    found = []
    for inputs in (workload.inputs, [tensor.double() for tensor in workload.inputs]):
        _, both = prepare(dataclasses.replace(workload, inputs=inputs, row_counts=()), "normops")
        torch.manual_seed(1)  # the same masks in both
        found.append([result.float() if result.element_size() == 1 else result for result in both()])
    error = float(
        torch.stack([(got - want).norm() / want.norm() for got, want in zip(*found, strict=True)]).max()
    )
    limit = workload.tolerance * max(*(torch.finfo(tensor.dtype).eps for tensor in workload.inputs), 1e-5)
    if not error <= limit:
        raise AssertionError(f"the error against float64 is {error:.1e}, above {limit:.1e}")
    return error


def run(case: Case, contenders: list[str], bandwidth: float | None) -> dict[str, Any]:
    workload, clock = case.make(), CLOCKS[case.clock]
    record: dict[str, Any] = {
        "case": case.name,
        "series": case.series,
        "error": error_against_float64(workload),
    }
    if workload.bytes_moved and bandwidth and case.clock == "graph":
        record["floor"] = [count / bandwidth for count in workload.bytes_moved]
    if workload.flops:
        record["flops"] = [workload.flops, 2.5 * workload.flops]
    record["peak_mb"] = {}
    rounds: dict[str, list[list[float]]] = {contender: [] for contender in contenders}
    for contender in contenders * case.rounds:
        forward, both = prepare(workload, contender)
        if workload.inputs[0].is_cuda and not workload.row_counts:
            record["peak_mb"][contender] = measure.peak_megabytes(both)
        rounds[contender].append(
            [clock(work) for work in ([forward, both] if workload.trains else [forward])]
        )
    record["times"] = {}
    for contender, times in rounds.items():
        forward_time, *both_ways = map(statistics.median, zip(*times, strict=True))
        record["times"][contender] = [forward_time, *(total - forward_time for total in both_ways)]
    return record
