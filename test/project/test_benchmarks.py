"""The benchmark command. Its figures are not asserted: tests share the machine."""

import functools
import json
from unittest import mock

import pytest
import torch
from compare import comparable
from programs import ROOT, python
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import case, hstu_cases, mlp_cases, report, suites, sweep, transformer_cases
from benchmarks.__main__ import main


@pytest.mark.release
def test_it_writes_a_table_and_json_and_overwrites_nothing(tmp_path, monkeypatch, capsys):
    printed = python("-m", "benchmarks", "cpu", "--out", tmp_path)
    (record,) = json.loads((tmp_path / "results.json").read_text())["suites"]["cpu"]
    assert list(record["times"]) == ["normops", "eager"]
    assert 0 < record["error"] <= 1e-5  # the command's own limit for float32
    assert printed.startswith((tmp_path / "results.md").read_text(encoding="utf-8"))
    monkeypatch.setattr("sys.argv", ["benchmarks", "cpu", "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "new or empty folder" in capsys.readouterr().err


def test_a_wrong_result_is_not_timed():
    wrong = case.Workload(lambda ops, x: x + (x.dtype == torch.float32), [torch.randn(9)])
    with pytest.raises(AssertionError, match="error against float64"):
        case.run(case.Case("wrong", lambda: wrong), ["normops"], None)


def test_every_call_takes_the_next_row_count():
    inputs = [torch.randn(9, 4), torch.randn(4)]
    workload = case.Workload(lambda ops, x, weight: ops.rms_norm(x, weight), inputs, row_counts=[3, 9, 5])
    forward, both = case.prepare(workload, "normops")
    assert [len(results[0]) for results in (forward(), both(), forward())] == [9, 5, 3]


def test_contenders_get_the_same_gradient_whatever_their_results_memory_format():
    def call(ops, x):
        return x.clone(
            memory_format=torch.channels_last if ops is torch.ops.normops else torch.contiguous_format
        )

    workload = case.Workload(call, [torch.randn(2, 3, 4, 5)])
    torch.testing.assert_close(*[case.prepare(workload, name)[1]() for name in ("normops", "eager")])


def assert_it_can_be_timed(workload):
    """It passes the command's own check, and its peer computes the same."""
    assert case.error_against_float64(workload) > 0
    ours, peers = [case.prepare(workload, contender)[1]() for contender in ("normops", "eager")]
    for got, want in zip(peers, ours, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        got, want = comparable(got), comparable(want)
        assert (got - want).norm() <= 2 * torch.finfo(torch.bfloat16).eps * want.norm()


TRANSFORMER_SUITES = [suites.SUITES[name] for name in ("transformer", "rope", "float8")]


@pytest.mark.crossing(full_size=[suite[0] for suite in TRANSFORMER_SUITES])
@pytest.mark.parametrize(
    "full_size", [found for suite in TRANSFORMER_SUITES for found in suite], ids=lambda found: found.name
)
def test_the_transformer_cases_on_a_few_rows(full_size, device):
    few = dict(rows=8, batch=2, length=4)
    arguments = {name: few.get(name, value) for name, value in full_size.make.keywords.items()}
    randn = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    assert_it_can_be_timed(full_size.make.func(randn, **arguments))


@pytest.mark.parametrize("full_size", suites.SUITES["spatial"], ids=lambda found: found.name)
def test_the_spatial_cases_on_a_small_image(full_size, device):
    randn = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    assert_it_can_be_timed(full_size.make.func(randn, **full_size.make.keywords | dict(shape=(2, 64, 3, 5))))


@pytest.mark.parametrize("family", transformer_cases.FAMILIES)
def test_the_transformer_families_at_an_odd_multiple_of_32(family, device):
    randn = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    workload = transformer_cases.FAMILIES[family](randn, 32, 96)
    assert workload.inputs[0].numel() == 32 * 96
    assert_it_can_be_timed(workload)


def test_the_mlps_bare_baseline_does_the_same_matmuls(device):
    randn = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    with mock.patch.object(hstu_cases, "randn", randn):
        workload = mlp_cases.block(32, 64, trains=True)
    assert_it_can_be_timed(workload)
    flops = set()
    for contender in ("normops", "eager", case.BARE):
        _, both = case.prepare(workload, contender)
        with FlopCounterMode(display=False) as counter:
            both()
        flops.add(counter.get_total_flops())
    assert flops == {3 * 2 * 32 * 3 * 64 * 192}


def test_the_floors_of_the_main_transformer_cases():
    """In microseconds, at 3.02 TB/s."""
    randn = functools.partial(torch.empty, dtype=torch.bfloat16, device="meta")
    makers = [found.make for found in transformer_cases.SUITES["transformer"][:7]]
    moved = [make.func(randn, **make.keywords).bytes_moved for make in makers]
    floors = [(round(forward / 3.02e6), round(backward / 3.02e6)) for forward, backward in moved]
    assert floors == [(133, 200), (267, 400), (200, 300), (267, 444), (267, 444), (222, 333), (333, 500)]


def test_the_plots_are_drawn_from_json(tmp_path):
    report.draw_plots(json.loads((ROOT / "docs/figures/results.json").read_bytes()), tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["lengths.png", "widths.png"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--match", "batch_norm"], "no op has 'batch_norm'"),
        (["130"], "multiple of 4 from 4 to 65536, got 130"),
        (["--out", __file__], "must be a new file"),
    ],
)
def test_the_sweep_refuses_bad_flags(flags, message, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["sweep", *flags])
    with pytest.raises(SystemExit, match="2"):
        sweep.main()
    assert message in capsys.readouterr().err


def test_the_sweep_gives_an_op_the_same_random_widths_whichever_others_run(monkeypatch, tmp_path):
    def points(*flags):
        monkeypatch.setattr("sys.argv", ["sweep", "--random", "2", "--out", str(tmp_path / "new"), *flags])
        with mock.patch.object(sweep, "run", return_value=[]) as run:
            sweep.main()
        return [point for point in run.call_args.args[0] if "sandwich" in point.family]

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert points() == points("--match", "sandwich") != points("--seed", "1")


def test_the_sweep_reports_the_worst_width_of_each_band():
    efficiencies = {96: (0.8, 0.9), 8192: (0.9, 0.7), 8224: (0.6, 0.5)}
    records = [
        dict(family="rms_norm", dtype="bf16", name="shipped", width=width, direction=way, efficiency=value)
        for width, both in efficiencies.items()
        for way, value in zip(report.DIRECTIONS, both, strict=True)
    ]
    cells = [cell.strip() for cell in sweep.worst_of_each_band(records).splitlines()[-1].split("|")]
    assert cells[3:6] == ["0.80 at 96 / 0.70 at 8192", "0.60 at 8224 / 0.50 at 8224", ""]
