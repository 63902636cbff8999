"""Time `fuse` and the compile backend beside plain PyTorch, torch.compile and Liger."""

import argparse
import json
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from tqdm import tqdm

from .. import liger
from . import blocks, models, worker
from .contenders import Case

SUITES = {"models": models.CASES, "fusions": blocks.CASES}
MOST_ERROR = 0.1  # between contenders, after up to 28 layers in bfloat16


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.unedited", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", default=["models"], help=f"of: {', '.join(SUITES)}; default: models"
    )
    parser.add_argument("--match", default="", metavar="TEXT", help="only the cases with this in their name")
    parser.add_argument("--out", type=Path, metavar="JSONL", help="a new file, for the figures of each case")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite is named {unknown.pop()}: choose from {', '.join(SUITES)}")
    args.cases = [case for suite in args.suites for case in SUITES[suite] if args.match in case.name]
    if not args.cases:
        parser.error(f"no case of {', '.join(args.suites)} has {args.match!r} in its name")
    if args.out and args.out.exists():
        parser.error(f"--out must be a new file, got {args.out}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and PyTorch finds none")
    return args


def time_case(case: Case, homes: dict[str, ProcessPoolExecutor]) -> dict[str, Any]:
    """One process uses the GPU at a time, and the contenders take turns."""
    first = {name: home.submit(worker.load, case.name, name).result() for name, home in homes.items()}
    want = next(iter(first.values()))[0]
    errors = {name: float((got - want).norm() / want.norm()) for name, (got, _) in first.items()}
    if not all(error <= MOST_ERROR for error in errors.values()):
        raise AssertionError(f"the contenders of {case.name} disagree: {errors}")
    rounds = [
        [home.submit(worker.time, case.name, name).result() for name, home in homes.items()]
        for _ in range(case.rounds)
    ]
    for home in homes.values():
        home.submit(worker.unload).result()
    times = dict(zip(homes, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    return {
        "case": case.name,
        "times": times,
        "peak_mb": {name: peak for name, (_, peak) in first.items()},
        "errors": errors,
    }


def main() -> None:
    args, spawn = parse_flags(), multiprocessing.get_context("spawn")
    jobs = [
        (case, name)
        for case in args.cases
        for name in case.contenders
        if liger.INSTALLED or "Liger" not in name
    ]
    lock, count = spawn.Lock(), min(os.cpu_count() or 1, 16, len(jobs))
    workers = [ProcessPoolExecutor(1, spawn, worker.start, (lock,)) for _ in range(count)]
    jobs.sort(key=lambda job: not job[1].endswith(("compile", "backend")))  # spreads the slow ones
    homes = {job: workers[place % count] for place, job in enumerate(jobs)}
    compiling = {
        home.submit(worker.compile_ahead, case.name, name): (case, name)
        for (case, name), home in homes.items()
    }
    for future in tqdm(as_completed(compiling), "compiling", len(compiling)):
        case, name = compiling[future]
        if error := future.exception():
            if "Liger" not in name:
                raise error
            tqdm.write(f"{name} fails on {case.name}, and is left out: {error}")
            del homes[case, name]
    rows = []
    for case in tqdm(args.cases, "timing"):
        record = time_case(
            case, {name: homes[case, name] for name in case.contenders if (case, name) in homes}
        )
        rows += [[case.name, name, time, record["peak_mb"][name]] for name, time in record["times"].items()]
        if args.out:
            with args.out.open("a") as file:  # an interrupted run keeps what it has
                print(json.dumps(record), file=file)
    print(tabulate(rows, ["case", "contender", "µs", "peak MB"], "github", floatfmt=".0f"))


if __name__ == "__main__":
    main()
