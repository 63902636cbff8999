"""The recommender's ranking model."""

import random
import re

import pytest
import torch
import torch.nn.functional as F
from compare import compile_backend
from programs import python
from recommenders import small_ranker

from benchmarks import ranker_step
from examples.graphs import padded_sizes
from examples.recommender import export, rank, ratings
from examples.recommender.ranker import RankerConfig
from examples.recommender.ratings import Rating
from examples.recommender.slates import Slates, pack_slates
from examples.training import World


def examples(users):
    return rank.draw(ratings.generate(users).users, 200, random.Random(0))


def slates_of(chosen, device):
    return pack_slates(*zip(*(example[:3] for example in chosen), strict=True), device)


def uneven(users):
    """The last two users have no history and no candidates."""
    *others, new, idle = examples(users)
    return [*others, new._replace(history=[]), idle._replace(slate=[], labels=[])]


def loss_and_gradients(model, inputs):
    loss = rank.loss(model, **inputs)
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def test_packing():
    time = 8 * 86400 + 5 * 3600
    slates = pack_slates([[Rating(4, 10), Rating(5, 20)], []], [[7], [8, 9]], [30, time])
    assert {name: tensor.tolist() for name, tensor in slates._asdict().items()} == dict(
        context=[[0, 24], [5, 25]],
        history=[4, 5],
        history_times=[10, 20],
        history_offsets=[0, 2, 2],
        candidates=[7, 8, 9],
        candidate_times=[30, time, time],
        candidate_offsets=[0, 1, 3],
    )
    with pytest.raises(ValueError, match="a history, candidates and a request time, got 1, 2 and 1"):
        pack_slates([[]], [[1], [2]], [0])


def test_the_twin_has_the_same_loss_and_gradients(device):
    inputs = rank.inputs(uneven(7), World(torch.device(device)))
    ours, twins = [loss_and_gradients(small_ranker(device, plain=plain), inputs) for plain in (False, True)]
    assert all(gradient.any() for gradient in ours[1])
    torch.testing.assert_close(ours, twins, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("plain", [False, True])
def test_padding_changes_no_loss_or_gradient(plain, device):
    model, inputs = small_ranker(device, plain=plain), rank.inputs(uneven(5), World(torch.device(device)))
    padded = dict(inputs)
    for name, padding in rank.padding([200], [160]).items():
        padded[name] = F.pad(inputs[name], (0, padding.sizes[0] - len(inputs[name])), value=padding.value)
    found = [loss_and_gradients(model, given) for given in (padded, inputs)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


@torch.no_grad()
def test_a_score_depends_on_its_user_and_on_no_other_candidate(device):
    model, (first, second) = small_ranker(device), examples(2)
    last = model(*slates_of([first, second], device))[-1:]
    alone = second._replace(slate=second.slate[-1:])
    torch.testing.assert_close(model(*slates_of([alone], device)), last, rtol=1e-4, atol=1e-5)
    for change in (dict(history=first.history), dict(time=alone.time + 7 * 86400)):
        assert (model(*slates_of([alone._replace(**change)], device)) - last).abs() > 1e-4


@torch._dynamo.config.patch(error_on_recompile=True)
def test_it_compiles_as_one_graph(device):
    model = small_ranker(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=compile_backend(device))
    for users in (9, 4, 6):
        slates = slates_of(examples(users), device)
        torch.testing.assert_close(compiled(*slates), model(*slates), rtol=1e-4, atol=1e-5)


def test_the_auc_counts_wins_and_halves_ties():
    users = [[Rating(0, 0), Rating(item, 1)] for item in (5, 5, 0, 6)]  # the only random item is 0

    def score(*tensors):
        return torch.tensor([0.0, 0, 0, 0, 0, 1, -1])[Slates(*tensors).candidates]

    assert rank.evaluate(score, users, 1, torch.device("cpu")) == (1 + 1 + 0.5 + 0) / 4


@pytest.mark.release
def test_it_learns():
    printed = python("-m", "examples.recommender", "--ranker")
    popular, ours = map(float, re.findall(r"AUC (\S+)", printed))
    assert popular < 0.6 and ours > 0.8


RUNS_THE_PACKAGE = """
import sys, torch
from torch._inductor import aoti_load_package

package = aoti_load_package(sys.argv[1])
for slates, want in torch.load(sys.argv[2]):
    torch.testing.assert_close(package(*slates), want, rtol=1e-4, atol=1e-4)
assert "torchnorm_ops" not in sys.modules
"""


@pytest.mark.release
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@torch.no_grad()
def test_the_package_serves_any_size_without_the_library(where, tmp_path):
    model, (one,) = small_ranker(where), examples(1)
    export.export_ranker(model, tmp_path / "ranker.pt2")
    smallest = one._replace(history=one.history[:1], slate=one.slate[:1])
    requests = [slates_of(chosen, where) for chosen in (uneven(40), examples(3), [one], [smallest])]
    torch.save([(tuple(slates), model(*slates)) for slates in requests], tmp_path / "cases.pt")
    python(
        "-c", RUNS_THE_PACKAGE, tmp_path / "ranker.pt2", tmp_path / "cases.pt", AOTI_RUNTIME_CHECK_INPUTS="1"
    )


@pytest.mark.parametrize(("load", "tokens"), [*zip(ranker_step.LOADS, (140_000, 14_000), strict=True)])
def test_the_benchmarks_batches_have_their_stated_sizes(load, tokens):
    rows = [len(ranker_step.random_batch(load, "cpu")["history"]) for _ in range(load.steps)]
    assert sum(rows) / len(rows) == pytest.approx(tokens, rel=0.1)


def test_the_benchmarks_two_steps_train_alike(device, monkeypatch):
    monkeypatch.setattr(ranker_step, "CONFIG", RankerConfig(200, dropout=0.0))
    load, curves = ranker_step.Load(4, 8, 5, padded_sizes(128, 256)), []
    batches = [ranker_step.random_batch(load, device) for _ in range(load.steps)]
    for index in range(2):
        torch.manual_seed(0)
        step = ranker_step.make_steps(load, device)[index]
        curves.append([step(**batch) for batch in batches])
    torch.testing.assert_close(*curves, rtol=0, atol=2e-2)  # in bfloat16
