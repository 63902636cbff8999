"""DTensor, DDP and FSDP2: two gloo ranks on loopback, and NCCL on as many as two GPUs."""

import re

import pytest
import torch
from programs import torchrun

DEVICES = pytest.mark.parametrize(
    ("where", "ranks"),
    [("cpu", 2), pytest.param("cuda", min(torch.cuda.device_count(), 2), marks=pytest.mark.cuda)],
)


@pytest.mark.release
@DEVICES
def test_sharded_runs_equal_the_single_process(where, ranks):
    from ranks import CHECKS

    printed = torchrun(ranks, "test/support/ranks.py", where)
    assert [printed.count(f"passed: {check.__name__}\n") for check in CHECKS] == [ranks] * len(CHECKS)


@DEVICES
def test_the_gpt_runs_under_torchrun(where, ranks):
    """DDP is left to the recommender, which wraps its model with the same code."""
    flags = ("--device", where, "--fsdp", "--steps", 2, "--eager", "--drop-path", 0.25)
    assert "at the last" in torchrun(ranks, "-m", "examples.gpt", *flags)


@pytest.mark.release
@DEVICES
@pytest.mark.parametrize("strategy", [(), ("--fsdp", "--negatives", 8)], ids=["ddp", "fsdp, sampled"])
def test_the_recommender_runs_under_torchrun(where, ranks, strategy):
    flags = ("--device", where, *strategy)
    assert torchrun(ranks, "-m", "examples.recommender", "--epochs", 1, *flags).count("HR@10") == 2


@DEVICES
def test_a_split_history_matches_one_process(where, ranks):
    hidden = dict(CUDA_VISIBLE_DEVICES="") if where == "cpu" else {}
    printed = torchrun(ranks, "-m", "examples.context_parallel", **hidden)
    (error,) = re.findall(rf"{ranks} ranks against one process.* (\S+)\n", printed)
    assert float(error) < 1e-5
