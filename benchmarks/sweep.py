"""Time the row kernels at many widths, and with --rivals, beside the tilings that they did not choose."""

import argparse
import contextlib
import functools
import itertools
import json
import multiprocessing
import os
import random
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from tabulate import tabulate
from tqdm import tqdm
from triton import next_power_of_2
from triton.runtime.errors import OutOfResources

from torchnorm_ops.kernels.rows.tiling import h100, rules
from torchnorm_ops.kernels.rows.tiling.rules import Tiling
from torchnorm_ops.library.kernel_op import KernelOp
from torchnorm_ops.ops import gated_rms, modulated, mul_dropout, norm, residual, rotary, sandwich

from . import case, measure, row_cases
from .report import DIRECTIONS
from .suites import FAMILIES

ROW_MODULES = (mul_dropout, gated_rms, modulated, norm, residual, rotary, sandwich)
OPS = [op for module in ROW_MODULES for op in vars(module).values() if isinstance(op, KernelOp)]
BANDS = ((64, 8192), (8224, 16384), (16416, 65536))
Record = dict[str, Any]


class Point(NamedTuple):
    family: str
    width: int
    dtype: str

    def workload(self, rows: int) -> case.Workload:
        randn = functools.partial(torch.randn, dtype=row_cases.DTYPES[self.dtype], device="cuda")
        return FAMILIES[self.family](randn, rows, self.width)


class Trial(NamedTuple):
    direction: str
    name: str
    rule: str  # the function in `rules` that is made to give the tiling
    tiling: Tiling | None  # or no wide kernel


@contextlib.contextmanager
def choosing(rule: str, choose: Any) -> Iterator[None]:
    for op in OPS:
        op.prepared.clear()
    with mock.patch.object(rules, rule, choose):
        yield


def deciding_rule(direction: str, both: measure.Work) -> tuple[str, tuple[Any, ...]]:
    """The rule that tiles that direction, and its arguments. The wide kernels have rules of their own."""
    for rule in (direction, f"wide_{direction}"):
        with choosing(rule, spy := mock.Mock(wraps=getattr(rules, rule))):
            both()
        if spy.called:
            return rule, spy.call_args.args
    raise LookupError(f"no rule tiles this op's {direction}")


def neighbours(shipped: Tiling, direction: str, width: int) -> dict[str, Tiling]:
    """One step away in each field. Backward, an SM keeps its number of warps when a program's changes."""
    block, warps, programs = shipped.block, shipped.warps, shipped.programs
    steps: dict[str, dict[str, Any]] = {
        "more warps": dict(warps=2 * warps, programs=max(programs // 2, 1)),
        "fewer warps": dict(warps=warps // 2, programs=programs * (2 if warps <= 8 else 1)),
    }
    if block <= 512:
        steps |= {"more rows": dict(rows=2 * shipped.rows), "fewer rows": dict(rows=shipped.rows // 2)}
    if block < width and not shipped.paired:
        steps |= {"wider chunks": dict(block=2 * block)}
        steps |= {} if shipped.in_teams else {"narrower chunks": dict(block=block // 2)}
    if direction == "forward":
        steps |= {"two an SM": h100.TWO_AN_SM} if 4096 < block <= 32768 else {}
        steps |= {"one read": dict(block=next_power_of_2(width), warps=16)} if block < width else {}
    else:
        more = max(4 // warps, 1)
        steps |= {
            "more stages": dict(stages=shipped.stages + 1),
            "fewer stages": dict(stages=shipped.stages - 1),
            "more programs": dict(programs=programs + more),
            "fewer programs": dict(programs=programs - more),
        }
        steps |= {"reload": dict(reload=not shipped.reload)} if block > 2048 and not shipped.in_teams else {}
    found = {name: shipped._replace(**changes) for name, changes in steps.items()}
    return {
        name: t
        for name, t in found.items()
        if min(t.rows, t.block, t.stages, t.programs) > 0 and 0 < t.warps <= 32
    }


def compile_trials(point: Point, rivals: bool) -> list[Trial]:
    """Checks the shipped tilings against float64 on a few rows, and leaves every kernel in Triton's cache."""
    workload = point.workload(rows=32)
    torch.autograd.set_multithreading_enabled(False)
    case.error_against_float64(workload)
    _, both = case.prepare(workload, "normops")
    trials = []
    for direction in DIRECTIONS:
        rule, (width, *call, device) = deciding_rule(direction, both)
        choose = functools.partial(getattr(rules, rule), width, *call)
        shipped, default = choose(device), choose(device._replace(hopper=False))
        trials.append(Trial(direction, "shipped", rule, shipped))
        for name, rival in (
            {"default": default} | neighbours(shipped, direction, width) if rivals else {}
        ).items():
            if rival != shipped:
                with contextlib.suppress(OutOfResources), choosing(rule, mock.Mock(return_value=rival)):
                    both()
                    trials.append(Trial(direction, name, rule, rival))
    return trials


def time_trials(point: Point, trials: list[Trial], bandwidth: float) -> Iterator[Record]:
    workload = point.workload(rows=row_cases.many_rows(point.width, point.dtype))
    forward, both = case.prepare(workload, "normops")
    floors = dict(zip(DIRECTIONS, workload.bytes_moved or (), strict=True))
    forward_time = 0.0
    for direction, name, rule, tried in trials:
        with choosing(rule, mock.Mock(return_value=tried)):
            took = (
                measure.graph_time(forward)
                if direction == "forward"
                else measure.graph_time(both) - forward_time
            )
        if (direction, name) == ("forward", "shipped"):
            forward_time = took
        efficiency = round(floors[direction] / bandwidth / took, 3)
        yield point._asdict() | dict(direction=direction, name=name, tiling=tried, efficiency=efficiency)


def worst_of_each_band(records: list[Record]) -> str:
    def worst(family: str, dtype: str, least: int, most: int) -> str:
        found = [
            r for r in shipped if (r["family"], r["dtype"]) == (family, dtype) and least <= r["width"] <= most
        ]
        ways = [[(r["efficiency"], r["width"]) for r in found if r["direction"] == way] for way in DIRECTIONS]
        return " / ".join("{:.2f} at {}".format(*min(way)) for way in ways if way)

    shipped = [record for record in records if record["name"] == "shipped"]
    forms = dict.fromkeys((record["family"], record["dtype"]) for record in shipped)
    rows = [[*form, *(worst(*form, *band) for band in BANDS)] for form in forms]
    return tabulate(rows, ["worst of", "dtype", *(f"{least} to {most}" for least, most in BANDS)], "github")


def beside_rivals(records: list[Record]) -> str:
    places: dict[tuple[Any, ...], dict[str, float]] = {}
    for r in records:
        places.setdefault((r["family"], r["dtype"], r["width"], r["direction"]), {})[r["name"]] = r[
            "efficiency"
        ]
    rows = [
        [*place, found["shipped"], found.get("default"), *max(found.items(), key=lambda item: item[1])]
        for place, found in places.items()
    ]
    return tabulate(rows, ["op", "dtype", "width", "direction", "shipped", "default", "best", ""], "github")


def edges() -> list[int]:
    """The first multiple of 32 in each range of widths that shares a tiling, where padding costs the most."""
    ends = {
        *(2**n * factor for n in range(5, 16) for factor in (1, 3)),
        *itertools.chain(*rules.WIDEST.values()),
    }
    ends |= {end for setting in (*h100.FORWARD, *h100.BACKWARD) for end in (setting.above, setting.to)}
    return sorted({width for end in ends if (width := end // 32 * 32 + 32) <= BANDS[-1][1]})


def random_widths(family: str, per_band: int, seed: int) -> list[int]:
    """Each family has a generator of its own, so its widths do not depend on which others run."""
    draw = random.Random(f"{seed} {family}").randrange
    return [draw(least, most + 1, 32) for least, most in BANDS * per_band]


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument(
        "widths", nargs="*", type=int, default=edges(), help="default: each tiling's narrowest"
    )
    parser.add_argument(
        "--random", type=int, default=0, metavar="N", help="add N for each op, from each band"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=row_cases.DTYPES, default="bf16")
    parser.add_argument("--match", default="", metavar="TEXT", help="only the ops with this in their name")
    parser.add_argument(
        "--rivals", action="store_true", help="also time the default and neighbouring tilings"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("benchmark-results", time.strftime("%Y%m%d-%H%M%S.jsonl"))
    )
    args = parser.parse_args()
    args.families = [family for family in FAMILIES if args.match in family]
    if not args.families:
        parser.error(f"no op has {args.match!r} in its name")
    if bad := [width for width in args.widths if not 0 < width <= BANDS[-1][1] or width % 4]:
        parser.error(f"a width must be a multiple of 4 from 4 to {BANDS[-1][1]}, got {bad[0]}")
    if args.out.exists():
        parser.error(f"--out must be a new file, got {args.out}")
    if not torch.cuda.is_available():
        parser.error("the sweep needs a GPU, and PyTorch finds none")
    return args


def run(points: list[Point], rivals: bool, out: Path) -> list[Record]:
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 16), multiprocessing.get_context("spawn")) as pool:
        compiling = pool.map(functools.partial(compile_trials, rivals=rivals), points)
        compiled = dict(zip(tqdm(points, "compiling"), compiling, strict=True))
    bandwidth, records = measure.copy_bandwidth(), []
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("x") as file:
        for point, trials in tqdm(compiled.items(), "timing"):
            for record in time_trials(point, trials, bandwidth):
                records.append(record)
                print(json.dumps(record), file=file, flush=True)  # an interrupted run keeps what it has
    return records


def main() -> None:
    args = parse_flags()
    points = [
        Point(family, width, args.dtype)
        for family in args.families
        for width in (*args.widths, *random_widths(family, per_band=args.random, seed=args.seed))
    ]
    records = run(points, args.rivals, args.out)
    print(beside_rivals(records) if args.rivals else worst_of_each_band(records))
    print(f"Written to {args.out}")


if __name__ == "__main__":
    main()
