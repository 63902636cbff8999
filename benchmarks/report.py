"""Tables and plots, drawn from the benchmark's JSON."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from tabulate import tabulate

Record = dict[str, Any]
DIRECTIONS = ("forward", "backward")


def _pair(values: list[float], digits: int) -> str:
    return " / ".join(f"{value:.{digits}f}" for value in values)


def efficiency(record: Record, contender: str = "normops") -> list[float]:
    return [floor / time for floor, time in zip(record["floor"], record["times"][contender], strict=False)]


def teraflops(record: Record) -> list[float]:
    return [
        flops / time / 1e6 for flops, time in zip(record["flops"], record["times"]["normops"], strict=True)
    ]


def _row(record: Record) -> dict[str, str]:
    row, times = {"case": record["case"]}, record["times"]
    row |= {name: _pair(pair, 1 if times["normops"][0] < 50 else 0) for name, pair in times.items()}
    if "floor" in record:
        row |= {
            "floor": _pair(record["floor"][: len(times["normops"])], 0),
            "efficiency": _pair(efficiency(record), 2),
        }
    if "flops" in record:
        row["TFLOP/s"] = _pair(teraflops(record), 0)
    if record["peak_mb"]:
        row["peak MB, in that order"] = ", ".join(f"{peak:.0f}" for peak in record["peak_mb"].values())
    return row


def tables(results: dict[str, Any]) -> str:
    parts = [", ".join(f"{name}: {value}" for name, value in results["machine"].items())]
    parts.append("Times are microseconds, forward / backward.")
    for suite, records in results["suites"].items():
        rows = [_row(record) for record in records]
        columns = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
        cells = [[row.get(name, "") for name in columns] for row in rows]
        parts += [f"## {suite}", tabulate(cells, list(columns), "github", disable_numparse=True)]
    return "\n\n".join(parts) + "\n"


def _lines(records: list[Record]) -> dict[str, list[Record]]:
    lines = defaultdict(list)
    for record in records:
        lines[record["series"][0]].append(record)
    return lines


def _plot_widths(figure: Any, records: list[Record]) -> None:
    lines = _lines(records)
    families = list(dict.fromkeys(name.split()[0] for name in lines))
    figure.set_size_inches(3.4 * len(families) + 2, 6)
    axes = figure.subplots(2, len(families), sharex=True, sharey=True, squeeze=False)
    for name, points in lines.items():
        family, dtype = name.split()
        for way, axis in enumerate(axes[:, families.index(family)]):
            for color, contender in enumerate(points[0]["times"]):
                axis.plot(
                    [point["series"][1] for point in points],
                    [efficiency(point, contender)[way] for point in points],
                    f"C{color}{'.-' if dtype == 'bf16' else ':'}",
                    label=f"{contender.replace('compiled', 'torch.compile')}, {dtype}",
                )
            axis.set(title=f"{family}, {DIRECTIONS[way]}", ylim=(0, 1.05))
    figure.supxlabel("width")
    figure.supylabel("efficiency: memory floor / time")


def _plot_lengths(figure: Any, records: list[Record]) -> None:
    figure.set_size_inches(10.5, 3.6)
    for way, axis in enumerate(figure.subplots(1, 2, sharey=True)):
        for name, points in _lines(records).items():
            axis.plot([p["series"][1] for p in points], [teraflops(p)[way] for p in points], ".-", label=name)
        axis.set(title=f"hstu_mha, {DIRECTIONS[way]}")
        axis.update_datalim([(points[0]["series"][1], 0)])
    figure.supxlabel("longest sequence")
    figure.supylabel("TFLOP/s")


def draw_plots(results: dict[str, Any], folder: Path) -> None:
    from matplotlib.figure import Figure

    for suite, plot in (("widths", _plot_widths), ("lengths", _plot_lengths)):
        if not results["suites"].get(suite):
            continue
        figure = Figure(layout="constrained")
        plot(figure, results["suites"][suite])
        for axis in figure.axes:
            axis.set_xscale("log", base=2)
            axis.xaxis.set_major_formatter("{x:.0f}")
            axis.grid(alpha=0.3)
            axis.title.set_fontsize(10)
        figure.legend(handles=max((axis.lines for axis in figure.axes), key=len), loc="outside right center")
        figure.suptitle(results["machine"]["device"], fontsize=10)
        figure.savefig(folder / f"{suite}.png", dpi=100)
