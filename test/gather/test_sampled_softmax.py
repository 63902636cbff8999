"""The sampled softmax loss."""

import math

import pytest
import torch
import torch.nn.functional as F
from compare import assert_accurate, assert_same, call, ones, run
from gather_inputs import SOFTMAX, sampled
from interpreter import programs_in_reverse
from torch.profiler import profile

from torchnorm_ops.reference import sampled_softmax as reference

ops = torch.ops.normops


def test_with_every_item_as_a_negative_it_is_cross_entropy(backend):
    arguments = sampled(5, 8, 0, 11, backend.device, normalize=False, temperature=0.5)
    arguments["negatives"] = torch.arange(11, device=backend.device).expand(5, -1)
    want = F.cross_entropy(
        arguments["queries"] @ arguments["table"].T / 0.5, arguments["positives"], reduction="none"
    )
    torch.testing.assert_close(SOFTMAX.op(**arguments), want)


def test_a_repeated_negative_counts_each_time_and_the_positive_once(backend):
    table, index = (
        torch.ones(3, 4, device=backend.device),
        torch.tensor([[1, 2, 2, 1], [0, 0, 0, 0]], device=backend.device),
    )
    loss = ops.sampled_softmax_loss(table[:2], table, index[:, 0], index[:, 1:])
    assert loss.tolist() == pytest.approx([math.log(3), 0])


@pytest.mark.crossing(width=[1, 300], dtype=[torch.float32])
@pytest.mark.parametrize("width", [1, 7, 16, 24, 50, 128, 200, 256, 300, 512, 5001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_width(width, dtype, backend, poisoned):
    # At width 1 a normalized row is ±1, so its gradient is terms that cancel. A small eps would magnify them.
    assert_accurate(SOFTMAX, sampled(9, width, 20, 13, backend.device, dtype, eps=0.5))


@pytest.mark.parametrize("negatives", [0, 1, 63, 64, 300])
def test_any_number_of_negatives(negatives, backend, poisoned):
    assert_accurate(SOFTMAX, sampled(9, 8, negatives, 30, backend.device))


def test_one_item_is_most_of_the_negatives(backend, poisoned):
    arguments = sampled(40, 8, 255, 5, backend.device)
    arguments["negatives"][:, 9:] = 3
    found = run(SOFTMAX, arguments)
    assert_accurate(SOFTMAX, arguments, found)
    with programs_in_reverse():
        assert_same(run(SOFTMAX, arguments), found)


@pytest.mark.parametrize("temperature", [0.01, 0.001])
def test_large_logits_do_not_overflow(temperature, backend):
    assert_accurate(
        SOFTMAX, sampled(9, 64, 100, 200, backend.device, normalize=False, temperature=temperature)
    )


def test_squares_beyond_float16(backend):
    arguments = sampled(9, 64, 10, 20, backend.device, torch.float16)
    assert_accurate(SOFTMAX, arguments | dict(table=arguments["table"] * 3000))


@pytest.mark.parametrize("eps", [0.01, 1e-24])
def test_a_row_of_zeros(eps, backend):
    arguments = sampled(9, 8, 10, 5, backend.device, eps=eps)
    arguments["table"][2] = 0
    assert_accurate(SOFTMAX, arguments)


@pytest.mark.parametrize("eps", [0.0, 1e-6])
def test_padding_and_unused_rows_may_hold_anything(eps, backend, poisoned):
    arguments = SOFTMAX(device=backend.device) | dict(eps=eps)
    want = run(SOFTMAX, arguments, cotangent=lambda loss, _: arguments["queries"][:, 0])
    arguments["queries"][-2:] = arguments["table"][0] = torch.nan
    arguments["negatives"][-2], arguments["negatives"][-1] = -7, 99
    assert_same(run(SOFTMAX, arguments, cotangent=lambda loss, _: arguments["queries"][:, 0]), want)
    assert not torch.cat([want["result 0"][-2:], *want["dqueries"][-2:], want["dtable"][0]]).any()


def test_padding_needs_no_table(backend, poisoned):
    arguments = sampled(3, 8, 2, 1, backend.device)
    found = run(SOFTMAX, arguments | dict(table=arguments["table"][:0], positives=arguments["positives"] - 1))
    assert not any(tensor.any() for tensor in found.values())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_shows_in_its_tokens_losses(bad, backend):
    arguments = sampled(20, 8, 2, 9, backend.device)
    arguments["table"][4, 1] = bad
    uses_it = (arguments["negatives"] == 4).any(1) | (arguments["positives"] == 4)
    assert_same(SOFTMAX.op(**arguments).isnan(), uses_it)


def test_the_loss_may_be_written_in_place(backend):
    arguments = SOFTMAX(device=backend.device)
    halved = run(SOFTMAX, arguments, lambda **given: SOFTMAX.op(**given).div_(2))
    assert_same({name: 2 * value for name, value in halved.items()}, run(SOFTMAX, arguments))


def test_rows_2_to_the_30_elements_apart(backend):
    buffer = torch.empty(2**31 + 64, dtype=torch.float16, device=backend.device)
    arguments = sampled(3, 8, 4, 3, backend.device, torch.float16)
    spread = {
        name: buffer.as_strided((3, 8), (2**30, 1), 16 * i).copy_(arguments[name])
        for i, name in enumerate(("queries", "table"))
    }
    torch.testing.assert_close(run(SOFTMAX, arguments | spread), run(SOFTMAX, arguments))


def test_the_reference_never_gathers_all_the_rows(monkeypatch):
    monkeypatch.setattr(reference, "_ELEMENTS_AT_ONCE", 7 * 32 * 64)
    arguments = sampled(100, 64, 31, 50, "cpu")
    with profile(profile_memory=True) as events:
        found = run(SOFTMAX, arguments)
    assert max(event.self_cpu_memory_usage for event in events.events()) <= 8 * 7 * 32 * 64  # in float64
    assert_accurate(SOFTMAX, arguments, found)


def test_the_references_forward_does_not_copy_the_table():
    arguments = sampled(2, 8, 3, 10_000, "cpu", torch.float16)
    with profile(profile_memory=True) as events:
        SOFTMAX.op(**arguments)
    assert max(event.self_cpu_memory_usage for event in events.events()) < 1000


def test_a_row_with_many_terms_keeps_its_accuracy(device):
    arguments = sampled(4000, 8, 128, 4, device)
    arguments["queries"] += 1
    exact = arguments | {name: arguments[name].double() for name in ("queries", "table")}
    got, want = [run(SOFTMAX, given, cotangent=ones)["dtable"] for given in (arguments, exact)]
    assert (got - want).norm() < 2e-6 * want.norm()


@pytest.mark.cuda
def test_the_kernels_take_a_fraction_of_the_gathered_rows_memory():
    arguments = sampled(2000, 256, 128, 1000, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before, found = torch.cuda.memory_allocated(), run(SOFTMAX, arguments)
    assert torch.cuda.max_memory_allocated() - before < 0.1 * 2000 * 128 * 256 * 4
    assert_accurate(SOFTMAX, arguments, found)


@pytest.mark.parametrize("bad", [-(2**63), -2, 13, 2**32, 2**63 - 1])
@pytest.mark.parametrize("name", ["positives", "negatives"])
def test_bad_indices_stay_within_the_table(name, bad, kernels, disarmed, poisoned):
    arguments = sampled(3, 8, 4, 13, kernels.device)
    arguments["table"] = F.pad(arguments["table"], (0, 0, 2, 2), value=torch.nan)[2:-2]
    arguments[name].view(-1)[1] = bad
    assert call(SOFTMAX.op, arguments)[0].isfinite().all()
