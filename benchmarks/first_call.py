"""Seconds that each row op's first forward and backward take, with nothing in Triton's cache."""

import multiprocessing
import os
import tempfile
import time

import torch

from .case import prepare
from .row_cases import ONE_OF_EACH, case


def first_call(family: str, width: int) -> float:
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        workload = case(family, 256, width).make()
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
    jobs = [(family, width) for family in ONE_OF_EACH for width in (768, 8192)]
    workers = max((os.cpu_count() or 1) // 4, 1)
    with multiprocessing.get_context("spawn").Pool(min(workers, len(jobs)), maxtasksperchild=1) as pool:
        for (family, width), seconds in zip(jobs, pool.starmap(first_call, jobs, 1), strict=True):
            print(f"{family}, width {width}: {seconds:.1f} s")


if __name__ == "__main__":
    main()
