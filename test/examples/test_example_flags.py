"""An example refuses a flag that cannot work before it starts, and says which."""

import argparse
import runpy
import sys

import pytest
import torch

from examples import gpt, quickstart, training
from examples.recommender import __main__ as recommender

SHARED = [
    (f"--seed {2**64}", "--seed: must be a whole number from"),
    (f"--seed {-(2**63) - 1}", "--seed: must be a whole number from"),
    ("--seed 1.5", "--seed: must be a whole number from"),
    ("--fsdp", "--fsdp needs torchrun"),
]
CASES = [
    *[(example, *case) for example in (gpt, recommender) for case in SHARED],
    (gpt, "--steps 0", "--steps: must be a whole number from 1"),
    (gpt, "--dropout nan", "--dropout: must be from 0 to below 1"),
    (gpt, "--drop-path 1", "--drop-path: must be from 0 to below 1"),
    (recommender, f"--epochs {2**63}", "--epochs: must be a whole number from 1"),
    (recommender, "--no-bias", "--no-bias needs --paper"),
    (recommender, "--negatives -1", "--negatives: must be a whole number from 0"),
    (recommender, "--ranker --paper", "--ranker cannot be combined with --paper or --negatives"),
    (recommender, "--ranker --negatives 0", "--ranker cannot be combined with --paper or --negatives"),
    (quickstart, "--width 0", "--width: must be a whole number from 1 to 1048576, got 0"),
    (quickstart, "--width 1048577", "--width: must be a whole number from 1 to 1048576, got 1048577"),
    (quickstart, "--rows -1", "--rows: must be a whole number from 1"),
    (quickstart, f"--rows {2**45}", "do not fit in memory"),
]


@pytest.mark.parametrize(
    ("example", "flags", "message"), CASES, ids=[f"{e.__name__} {f}" for e, f, _ in CASES]
)
def test_an_impossible_flag_is_refused(example, flags, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", *flags.split()])
    with pytest.raises(SystemExit, match="2"):
        example.main()
    assert message in capsys.readouterr().err


def test_the_quickstart_also_runs_as_a_lone_file(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["quickstart.py", "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(quickstart.__file__, run_name="__main__")
    assert "--rows" in capsys.readouterr().out


@pytest.mark.parametrize("seed", [-(2**63), -1, 2**64 - 1])
def test_every_seed_of_pytorchs_serves_every_rank(seed, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", "--seed", str(seed)])
    args, first = training.parse_flags(argparse.ArgumentParser()), torch.manual_seed(seed).initial_seed()
    for rank in (0, 1):
        training.World(torch.device("cpu"), rank=rank, size=2).seed_masks(args.seed)
        assert torch.initial_seed() == (first + rank) % 2**64
