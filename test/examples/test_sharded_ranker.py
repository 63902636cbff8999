"""The ranker with its item table sharded by TorchRec, on two gloo ranks."""

import importlib
import importlib.util
import re
import sys

import pytest
from programs import torchrun

NEEDS_TORCHREC = pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="needs TorchRec")


@NEEDS_TORCHREC
@pytest.mark.release
def test_two_ranks_train_as_one_process_does():
    assert torchrun(2, "test/support/sharded_ranks.py").count("matched\n") == 2


@NEEDS_TORCHREC
@pytest.mark.release
def test_the_command_learns():
    printed = torchrun(2, "-m", "examples.recommender.sharded")
    assert float(re.search(r"on 2 ranks, AUC (\S+)", printed)[1]) > 0.8


def test_without_torchrec_it_says_what_to_install(monkeypatch):
    for package in ("torchrec", "fbgemm_gpu"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match="pip install torchrec"):
        importlib.import_module("examples.recommender.sharded")
