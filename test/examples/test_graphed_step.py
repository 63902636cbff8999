"""The helper that replays a training step. Without a GPU, its graphs are simulated."""

import copy
import gc
import random

import numpy
import pytest
import simulated_graphs
import torch
import torch.nn.functional as F
from programs import python
from recommenders import small, small_ranker
from torch import nn

from examples.graphs import PATIENCE, GraphedStep, Padding, padded_sizes
from examples.recommender import fit, loop, rank, ratings
from examples.training import World

SIZES = [8, 16, 32]
PADDING = dict(x=Padding(SIZES), y=Padding(SIZES, -100))
LENGTHS = [5, 12, 3, 30, 7, 16, 40, 9, 2, 32, 33, 8, 17, 1, 14]  # two are too large for every size


@pytest.fixture(autouse=True)
def graphs_on_any_device(device, monkeypatch):
    if device == "cpu":
        simulated_graphs.simulate(monkeypatch)
    yield
    if device == "cuda":
        gc.collect()  # an exception may hold a graph, whose collection would spoil a later capture


def adam(parameters, lr=0.02):
    return torch.optim.Adam(parameters, lr, fused=True, capturable=True)


class Trainer:
    def __init__(self, device, optimizer=adam, dropout=0.0):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(dropout), nn.Tanh(), nn.Linear(16, 3))
        self.optimizer, self.calls = optimizer(self.model.to(device).parameters()), 0

    def step(self, x, y):
        self.calls += 1
        loss = F.cross_entropy(self.model(x).float(), y)
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        return loss.detach()

    def graphed(self, step=None, padding=PADDING, **options):
        return GraphedStep(step or self.step, self.model, self.optimizer, padding, **options)


def batches(device, lengths=LENGTHS):
    generator = torch.Generator().manual_seed(1)
    inputs = [torch.randn(length, 4, generator=generator).to(device) for length in lengths]
    return [dict(x=x, y=x[:, :3].argmax(1)) for x in inputs]


def assert_it_trains_as_eager(make, data, between=lambda trainer, index: None, **options):
    """Returns the graphed trainer and its helper. No replay may overwrite an earlier loss."""
    found = []
    for is_graphed in (False, True):
        trainer, losses = make(), []
        step = trainer.graphed(**options) if is_graphed else trainer.step
        for index, batch in enumerate(data):
            losses.append(step(**batch))
            between(trainer, index)
        found.append((losses, trainer.model.state_dict(), trainer.optimizer.state_dict()["state"]))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
    return trainer, step


OPTIMIZERS = [
    pytest.param(adam, id="fused Adam"),
    pytest.param(lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), id="SGD"),
    pytest.param(lambda p: torch.optim.AdamW(p, 0.02, capturable=True), id="AdamW", marks=pytest.mark.cuda),
]


@pytest.mark.filterwarnings("ignore:This instance was constructed")
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_batch_trains_once_whatever_its_size(optimizer, device):
    trainer, step = assert_it_trains_as_eager(lambda: Trainer(device, optimizer), batches(device))
    assert step.graph_count == len(SIZES)
    assert trainer.calls == 1 + 2 * len(SIZES) + 2  # the optimizer's state, warm-ups and captures, too large
    assert all(parameter.grad is None for parameter in trainer.model.parameters())


def test_a_replay_draws_the_eager_steps_dropout_mask(device):
    data, padding = batches(device, [8] * 6), dict(x=Padding([8]))
    _, step = assert_it_trains_as_eager(lambda: Trainer(device, dropout=0.5), data, padding=padding)
    assert step.graph_count == 1


def test_the_first_graph_is_the_largest(device):
    trainer, rows = Trainer(device), []
    step = trainer.graphed(lambda x, y: rows.append(len(x)) or trainer.step(x, y))
    for batch in batches(device, [3] * 7):
        step(**batch)
    assert rows == [32, 32, 32, 8, 8]


def scheduled(device):
    trainer = Trainer(device, lambda p: adam(p, torch.tensor(0.05, device=device)))
    trainer.scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda step: 0.8**step)
    return trainer


def test_a_schedule_reaches_the_graphs(device):
    _, step = assert_it_trains_as_eager(
        lambda: scheduled(device), batches(device), lambda trainer, _: trainer.scheduler.step()
    )
    assert step.graph_count == len(SIZES)


def replace_a_weight(trainer):
    trainer.model[0].weight.data = 0.5 * trainer.model[0].weight.data


CHANGES = {
    "learning rate": lambda t: t.optimizer.param_groups[0].update(lr=0.001),
    "betas": lambda t: t.optimizer.param_groups[0].update(betas=(0.5, 0.9)),
    "checkpoint": lambda t: t.optimizer.load_state_dict(copy.deepcopy(t.optimizer.state_dict())),
    "frozen layer": lambda t: t.model[0].requires_grad_(False),
    "dropout": lambda t: setattr(t.model[1], "p", 1.0),
    "new layer": lambda t: t.model.__setitem__(2, nn.Sigmoid()),
    "new weight": replace_a_weight,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_captured_anew(change, device):
    def between(trainer, index):
        if index == 5:
            CHANGES[change](trainer)

    _, step = assert_it_trains_as_eager(lambda: Trainer(device), batches(device, [7] * 12), between)
    assert step.graph_count == 2


class Switched(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 3), nn.Linear(4, 3)
        self.head, self.activation, self.scale, self.shifts = self.first, torch.tanh, numpy.float32(1), [0.0]

    def forward(self, x):
        return float(self.scale) * self.activation(self.head(x) + self.shifts[0])


SWITCHES = {
    "another of its own modules": lambda model: setattr(model, "head", model.second),
    "function": lambda model: setattr(model, "activation", F.gelu),
    "NumPy number": lambda model: setattr(model, "scale", numpy.float32(3)),
    "entry of a list": lambda model: model.shifts.insert(0, 1.0),
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_so_is_a_change_of_an_attribute(switch, device):
    def make():
        trainer = Trainer(device)
        trainer.model = Switched().to(device)
        trainer.optimizer = adam(trainer.model.parameters())
        return trainer

    def between(trainer, index):
        if index == 5:
            SWITCHES[switch](trainer.model)

    assert assert_it_trains_as_eager(make, batches(device, [7] * 12), between)[1].graph_count >= 1


def test_a_change_at_every_step_runs_eagerly_and_says_so(device):
    def decay(trainer, _):
        trainer.optimizer.param_groups[0]["lr"] *= 0.9

    with pytest.warns(UserWarning, match=r"each changes optimizers\[0\].param_groups\[0\].lr"):
        _, step = assert_it_trains_as_eager(lambda: Trainer(device), batches(device, [7] * PATIENCE), decay)
    assert step.graph_count == 0


@pytest.mark.cuda
@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizer_that_counts_on_the_host_runs_eagerly(foreach):
    def make():
        return Trainer("cuda", lambda p: torch.optim.Adagrad(p, 0.1, lr_decay=0.5, foreach=foreach))

    with pytest.warns(UserWarning, match=r"each changes optimizers\[0\].state\[0\].step"):
        assert_it_trains_as_eager(make, batches("cuda", [7] * PATIENCE))


def test_autocast_around_the_helper_casts_the_new_weights(device):
    eager, graphed = Trainer(device), Trainer(device).graphed(padding={})
    data = batches(device, [8] * 6)
    with torch.autocast(device, torch.bfloat16):
        got = [graphed(**batch) for batch in data]
    want = [torch.autocast(device, torch.bfloat16)(eager.step)(**batch) for batch in data]
    assert graphed.graph_count == 1
    torch.testing.assert_close((got, graphed(**data[0])), (want, eager.step(**data[0])))


def test_the_number_of_graphs_is_bounded(device):
    data = batches(device, [2, 2, 2, 3, 3, 4, 4, 4, 3, 2])
    with pytest.warns(UserWarning, match="over max_graphs=2 shapes"):
        _, step = assert_it_trains_as_eager(lambda: Trainer(device), data, padding={}, max_graphs=2)
    assert step.graph_count == 2


def test_results_keep_their_structure(device):
    trainer = Trainer(device)
    step = trainer.graphed(lambda x, y: (trainer.step(x, y), {"sum": (x + 1).sum(), "none": None}))
    data = batches(device, [30] * 5)
    results = [step(**batch)[1] for batch in data]
    want = [{"sum": batch["x"].sum() + 32 * 4, "none": None} for batch in data]
    torch.testing.assert_close(results, want)


def test_a_step_that_a_replay_cannot_repeat_is_refused(device):
    def assert_refused(error, message, trainer, step=None):
        graphed = trainer.graphed(step)
        with pytest.raises(error, match=message):
            for batch in batches(device):
                graphed(**batch)

    def count_late(x, y):
        trainer.model.passed = trainer.calls >= 2
        return trainer.step(x, y)

    trainer = Trainer(device)
    assert_refused(RuntimeError, "the step changed model.passed", trainer, count_late)
    assert_refused(RuntimeError, "must step all the optimizers", trainer, lambda x, y: x.sum())
    assert_refused(RuntimeError, "must not write to x", trainer, lambda x, y: trainer.step(x.add_(1), y))
    assert_refused(RuntimeError, "and no other", Trainer(device), trainer.step)
    assert_refused(TypeError, "must return tensors", trainer, lambda x, y: trainer.step(x, y).item())
    assert_refused(ValueError, "create Adam with capturable=True", Trainer(device, torch.optim.Adam))
    torch.optim.lr_scheduler.StepLR(trainer.optimizer, 30)
    assert_refused(ValueError, r"lr=torch.tensor\(", trainer)
    trainer = scheduled(device)
    assert_refused(
        RuntimeError, "outside the step", trainer, lambda x, y: (trainer.step(x, y), trainer.scheduler.step())
    )


def test_bad_arguments_are_refused(device, monkeypatch):
    step, (batch,) = Trainer(device).graphed(), batches(device, [3])
    for error, message, inputs in [
        (TypeError, "scale must be a tensor", dict(batch, scale=0.5)),
        (ValueError, "x must be on the model's device", dict(batch, x=batch["x"].to("meta"))),
        (ValueError, "x must not require a gradient", dict(batch, x=batch["x"].clone().requires_grad_())),
        (ValueError, "padding names y", dict(x=batch["x"])),
        (ValueError, "padding names y", dict(batch, y=batch["y"][0])),
    ]:
        with pytest.raises(error, match=message):
            step(**inputs)
    with pytest.raises(TypeError, match="the padding of x must be a Padding"):
        Trainer(device).graphed(padding=dict(x=SIZES))
    for sizes in ([], [0], [1.5]):
        with pytest.raises(ValueError, match="positive integers"):
            Padding(sizes)
    for arguments in ((0, 9), (9, 8), (8, 9, 1)):
        with pytest.raises(ValueError, match="smallest <= largest and growth > 1"):
            padded_sizes(*arguments)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    with pytest.raises(ValueError, match="single process"):
        Trainer(device).graphed()


READS_THE_LOSS = """
import torch
from examples.graphs import GraphedStep

model = torch.nn.Linear(4, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)

def step(x):
    loss = model(x).sum()
    loss.backward()
    optimizer.step()
    print(loss.item())

graphed = GraphedStep(step, model, optimizer, {})
for _ in range(4):
    graphed(x=torch.ones(2, 4, device="cuda"))
"""


@pytest.mark.cuda
def test_a_read_on_the_host_is_explained():
    """In its own process, since a failed capture leaves the GPU's random generator unusable."""
    assert "ran eagerly, but cannot be captured" in python("-c", READS_THE_LOSS, succeeds=False)


def test_padded_sizes_cover_the_range_in_small_steps():
    assert padded_sizes(1000, 2000, growth=1.25) == [1024, 1280, 1664, 2048]
    assert padded_sizes(5, 5) == [128]


def test_without_graphs_every_batch_is_padded_and_runs_eagerly(monkeypatch):
    monkeypatch.undo()
    trainer, step = assert_it_trains_as_eager(lambda: Trainer("cpu", torch.optim.Adam), batches("cpu"))
    assert (step.graph_count, trainer.calls) == (0, len(LENGTHS))


@pytest.mark.cuda
def test_all_the_graphs_take_little_more_memory_than_the_largest():
    """The batches grow, which is the worst order for a shared pool."""
    model = nn.Sequential(nn.Linear(4, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 3))
    trainer, sizes = Trainer("cuda"), padded_sizes(16_000, 64_000)
    trainer.model, trainer.optimizer = model.cuda(), adam(model.parameters(), 1e-4)
    step = trainer.graphed(padding=dict(x=Padding(sizes), y=Padding(sizes, -100)))

    def reserved_after(lengths):
        for batch in batches("cuda", lengths):
            step(**batch)
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    before = reserved_after([])
    with_one = reserved_after(sizes[:1] * 3) - before
    with_all = reserved_after(sorted(2 * sizes)) - before
    assert step.graph_count == len(sizes) > 10
    assert with_all < 1.25 * with_one
    assert reserved_after(random.Random(0).choices(range(1, 70_000), k=50)) - before <= with_all + 2**25


class Float32World(World):
    def autocast(self):
        return torch.autocast(self.device.type, enabled=False)


def retrieval(kind, compiled=False):
    def train(users, world):
        model = small(world.device, kind)
        return fit.train(
            torch.compile(model, dynamic=True) if compiled else model, users, 40, 4, world, seed=0
        )

    return train


def ranking(users, world):
    return rank.train(small_ranker(world.device), users, 200, 4, world, seed=0)


@pytest.mark.parametrize(
    "train",
    [
        pytest.param(retrieval("paper"), id="paper"),
        pytest.param(ranking, id="ranker"),
        pytest.param(
            retrieval("default", True), id="compiled", marks=[pytest.mark.cuda, pytest.mark.release]
        ),
    ],
)
def test_the_recommenders_replayed_losses_are_the_eager_ones(train, device, monkeypatch):
    made, curves = [], []
    monkeypatch.setattr(loop, "BATCH", 6)
    monkeypatch.setattr(loop, "GraphedStep", lambda *given: made.append(GraphedStep(*given)) or made[0])
    for graphed in (False, True):
        monkeypatch.setattr(loop, "uses_graphs", lambda _, graphed=graphed: graphed)
        curves.append(train(ratings.generate(16).users, Float32World(torch.device(device))))
    assert len(curves[1]) == 12
    assert made[0].graph_count >= 2  # an epoch's last batch has fewer users
    torch.testing.assert_close(*curves, rtol=1e-4, atol=1e-4)
