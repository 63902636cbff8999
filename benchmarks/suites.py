"""Every case by suite, every family of row ops, and compiling them ahead of the timed run."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch
import torch._inductor.config
from tqdm import tqdm

from . import (
    case,
    float8_cases,
    gather_cases,
    hstu_cases,
    layer_cases,
    mlp_cases,
    model_cases,
    rope_cases,
    row_cases,
    serving_cases,
    spatial_cases,
    transformer_cases,
)

FAMILIES = row_cases.FAMILIES | transformer_cases.FAMILIES
SUITES: dict[str, list[case.Case]] = {}
for module in (
    row_cases,
    transformer_cases,
    rope_cases,
    float8_cases,
    spatial_cases,
    mlp_cases,
    hstu_cases,
    serving_cases,
    layer_cases,
    gather_cases,
    model_cases,
):
    for name, cases in module.SUITES.items():
        SUITES.setdefault(name, []).extend(cases)

Job = tuple[str, int, str]  # a suite, a case's place in it, and a contender
GPU_BYTES_A_WORKER = 5.5e9


def _compile(job: Job) -> None:
    suite, index, contender = job
    torch._inductor.config.compile_threads = 1
    with contextlib.suppress(Exception):  # the timed run will try again, and report
        case.prepare(SUITES[suite][index].make(), contender)
    torch.cuda.empty_cache()


def compile_in_parallel(jobs: list[Job]) -> None:
    """Fills the compilers' caches on disk."""
    workers = min(os.cpu_count() or 1, int(torch.cuda.mem_get_info()[0] / GPU_BYTES_A_WORKER), len(jobs))
    if workers > 1:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            list(tqdm(pool.map(_compile, jobs), "compiling", len(jobs)))
