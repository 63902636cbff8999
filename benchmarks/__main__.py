"""Time the ops beside eager PyTorch, torch.compile, Liger and the memory floor."""

import argparse
import importlib.metadata
import json
import platform
import time
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from . import case, liger, measure, report
from .suites import SUITES, compile_in_parallel


def describe_machine(bandwidth: float | None) -> dict[str, Any]:
    machine = {
        "device": platform.machine(),
        "CPU threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }
    if bandwidth:
        machine |= {"device": torch.cuda.get_device_name(), "copy TB/s": round(bandwidth / 1e6, 3)}
        packages = ["triton", *(["liger-kernel"] if liger.INSTALLED else [])]
        machine |= {package: importlib.metadata.version(package) for package in packages}
    return machine


def parse_flags() -> argparse.Namespace:
    default = (
        [
            "rows",
            "transformer",
            "rope",
            "float8",
            "spatial",
            "mlp",
            "attention",
            "bias",
            "ranges",
            "last_rows",
            "serving",
            "layer",
            "gather",
            "host",
            "cpu",
        ]
        if torch.cuda.is_available()
        else ["cpu"]
    )
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", default=default, help=f"of: {', '.join(SUITES)}; default: %(default)s"
    )
    parser.add_argument("--match", default="", metavar="TEXT", help="only the cases with this in their name")
    parser.add_argument("--no-peers", action="store_true", help="time only these ops")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="default: a new one in benchmark-results/")
    parser.add_argument("--redraw", type=Path, metavar="JSON", help="make tables and plots of an earlier run")
    args = parser.parse_args()
    args.out = args.out or Path("benchmark-results", time.strftime("%Y%m%d-%H%M%S"))
    if args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
        parser.error(f"--out must be a new or empty folder, got {args.out}")
    if args.redraw:
        try:
            args.results = json.loads(args.redraw.read_bytes())
            report.tables(args.results)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"--redraw needs a results.json from this command, got {args.redraw}: {error}")
        return args
    for suite in args.suites:
        if suite not in SUITES:
            parser.error(f"no suite is named {suite}: choose from {', '.join(SUITES)}")
        if suite != "cpu" and not torch.cuda.is_available():
            parser.error(f"the suite {suite} needs a GPU, and PyTorch finds none")
    args.cases = [
        (s, i) for s in args.suites for i, found in enumerate(SUITES[s]) if args.match in found.name
    ]
    if not args.cases:
        parser.error(f"no case of {', '.join(args.suites)} has {args.match!r} in its name")
    return args


def run(args: argparse.Namespace) -> dict[str, Any]:
    def contenders(suite: str, index: int) -> list[str]:
        return SUITES[suite][index].contenders[: 1 if args.no_peers else None]

    bandwidth = None
    if on_gpu := [(suite, index) for suite, index in args.cases if suite != "cpu"]:
        compile_in_parallel([(*key, name) for key in on_gpu for name in contenders(*key) if name != "eager"])
        bandwidth = measure.copy_bandwidth()
    results: dict[str, Any] = {"machine": describe_machine(bandwidth), "suites": {}}
    for suite, index in tqdm(args.cases, "timing"):
        record = case.run(SUITES[suite][index], contenders(suite, index), bandwidth)
        results["suites"].setdefault(suite, []).append(record)
        (args.out / "results.json").write_text(json.dumps(results))  # an interrupted run keeps what it has
    return results


def main() -> None:
    args = parse_flags()
    args.out.mkdir(parents=True, exist_ok=True)
    results = args.results if args.redraw else run(args)
    print(tables := report.tables(results))
    (args.out / "results.md").write_text(tables, encoding="utf-8")
    report.draw_plots(results, args.out)
    print(f"Written to {args.out}")


if __name__ == "__main__":
    main()
