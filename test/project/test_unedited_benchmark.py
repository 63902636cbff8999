"""The benchmark of `fuse` and the compile backend, without its clocks."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny_models import Backend

from benchmarks.unedited import __main__ as command
from benchmarks.unedited import blocks, contenders, models, worker
from examples.backend.gains import GAINS


def test_each_fusion_has_a_case_in_which_it_alone_matches():
    kinds = []
    for case in blocks.CASES:
        if not case.trains and ((", 8×" in case.name and "group" not in case.name) or "2×640" in case.name):
            (model, call), backend = case.build(True), Backend(on_cpu="eager")
            torch.compiler.reset()
            model.compile(backend=backend)
            with torch.no_grad():
                call()
            (kind,) = backend.fused
            kinds.append(kind)
    assert set(kinds) == set(GAINS)


def test_each_decoding_step_starts_after_the_prompt(monkeypatch):
    monkeypatch.setattr(
        models, "QWEN3", dict(hidden_size=32, intermediate_size=48, head_dim=4, num_key_value_heads=1)
    )
    work = contenders.prepare(next(case for case in models.CASES if "one token" in case.name), "fuse")
    assert torch.equal(work(), work())


def test_contenders_that_disagree_are_not_timed(monkeypatch):
    monkeypatch.setattr(worker, "load", lambda case, name: (torch.full([4], float(len(name))), 0.0))
    with ThreadPoolExecutor(1) as home, pytest.raises(AssertionError, match="disagree"):
        command.time_case(models.CASES[0], dict(plain=home, fuse=home))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["rows"], "no suite is named rows"),
        (["--match", "BERT"], "no case of models"),
        (["--out", __file__], "new file"),
    ],
)
def test_bad_flags(flags, message, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["unedited", *flags])
    with pytest.raises(SystemExit, match="2"):
        command.main()
    assert message in capsys.readouterr().err
