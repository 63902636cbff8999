"""Seconds that an op's first forward and backward take, with nothing in Triton's cache."""

import multiprocessing
import os
import tempfile
import time

import torch

from . import hstu_cases, row_cases
from .case import prepare

CASES = [
    *[row_cases.case(family, 256, width) for family in row_cases.ONE_OF_EACH for width in (768, 8192)],
    *[hstu_cases.causal(32, 1024, size) for size in (64, 128, 256)],
    *[
        hstu_cases.causal(32, 1024, size, ", masked", targets=64, contextual_seq_len=8)
        for size in (64, 128, 256)
    ],
]


def first_call(index: int) -> float:
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        workload = CASES[index].make()
        # What any op would pay: starting CUDA and autograd, and the imports of a first backward.
        x = workload.inputs[0].clone().requires_grad_()
        (x * x).backward(x)
        start = time.perf_counter()
        prepare(workload, "normops")
        torch.cuda.synchronize()
        return time.perf_counter() - start


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and PyTorch finds none")
    workers = max((os.cpu_count() or 1) // 4, 1)
    with multiprocessing.get_context("spawn").Pool(workers, maxtasksperchild=1) as pool:
        for case, seconds in zip(CASES, pool.imap(first_call, range(len(CASES))), strict=True):
            print(f"{case.name}: {seconds:.1f} s")


if __name__ == "__main__":
    main()
