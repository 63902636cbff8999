"""Splitting a tile's keys among programs."""

import hypothesis.strategies as st
import pytest
import torch
from attention_checks import (
    assert_counts_the_pairs,
    assert_float16_holds_the_range,
    check_request,
    countable,
    first_attempt_overflows,
    masks,
    requests,
    visits,
)
from attention_inputs import DELTA, PAGED, batch
from compare import assert_same, call, map_floats
from hypothesis import HealthCheck, given, settings
from launches import recorded_launches
from pages import new_rows, paged

from torchnorm_ops.kernels.attention.work import plan, tiling


@pytest.fixture
def small_parts(monkeypatch):
    """Short sequences are split too, on any device."""
    monkeypatch.setattr(tiling, "splitting", lambda *_: tiling.Splitting(wave=15, waves=1, fewest_keys=1))
    monkeypatch.setattr(tiling, "is_small_batch", lambda *_: True)


def as_delta(whole, new):
    rows = new_rows(whole["seq_offsets"], [new] * (len(whole["seq_offsets"]) - 1))
    return {name: value for name, value in whole.items() if name != "q"} | dict(
        delta_q=whole["q"][rows]
    ), rows


def parts_of(sample, arguments):
    """For each tile that has work, in the order of the plan."""
    with recorded_launches() as launches:
        call(sample.op, arguments)
    entries = launches[0].arguments["plan_ptr"].tolist()
    length, part, parts, targets = [
        field.value for field in (plan.LENGTH, plan.PART, plan.PARTS, plan.TARGETS)
    ]
    return [entry[parts] for entry in entries if entry[length] and entry[targets] >= 0 and entry[part] == 0]


@pytest.mark.crossing(tile=[(32, 16)])
@settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_paged_parts_cover_each_pair_once(data, tile, small_parts, kernels, poisoned):
    check_request(*data.draw(requests(kernels.device, *tile)))


@pytest.mark.crossing(tile=[(32, 16)])
@settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_the_parts_of_a_full_pass_cover_each_pair_once(data, tile, small_parts, kernels, poisoned):
    visits(batch(device=kernels.device, **data.draw(masks(*tile)) | dict(causal=True)))


@pytest.mark.parametrize("new", [1, 70])
@pytest.mark.parametrize("sizes", [(16, 3), (16, 200)], ids=str)
def test_the_parts_of_cached_queries_cover_each_pair_once(new, sizes, small_parts, kernels, poisoned):
    whole = countable(batch([70, 433], kernels.device, targets=[1, 40], sizes=sizes))
    arguments, rows = as_delta(whole, new)
    assert max(parts_of(DELTA, arguments)) > 4
    assert_counts_the_pairs(whole, rows, call(DELTA.op, arguments)[0])


@pytest.mark.crossing(parts=[19])
@pytest.mark.parametrize("parts", [18, 19, 37])
def test_any_number_of_parts_adds_up(parts, kernels, monkeypatch, poisoned):
    monkeypatch.setattr(tiling, "splitting", lambda *_: tiling.Splitting(wave=99, fewest_keys=1))
    whole = countable(batch([64 * parts], kernels.device, sizes=(16, 40)))
    arguments, rows = as_delta(whole, 9)
    assert parts_of(DELTA, arguments)[0] >= parts
    assert_counts_the_pairs(whole, rows, call(DELTA.op, arguments)[0])


def test_parts_follow_the_lengths_and_not_the_shapes(small_parts, kernels):
    """A CUDA graph that was sized for many users gives a lone one all the programs."""
    whole = batch([2048, 1024, 8, 1024], kernels.device)
    assert parts_of(PAGED, paged(whole, [1, 1, 1, 1], 32, padding=500)) == [7, 4, 4, 1]
    assert parts_of(PAGED, paged(whole, [1, 0, 0, 0], 32, padding=503)) == [15]


@pytest.mark.release
@pytest.mark.parametrize("users", [128, 129])
def test_around_the_most_tiles_that_are_split(users, small_parts, kernels, poisoned):
    whole = countable(batch([1] * (users - 1) + [900], kernels.device))
    arguments, rows = as_delta(whole, 1)
    assert (max(parts_of(DELTA, arguments)) > 1) == (users == 128)
    assert_counts_the_pairs(whole, rows, call(DELTA.op, arguments)[0])


@first_attempt_overflows
def test_float16_parts_may_exceed_its_range(small_parts, kernels):
    whole = batch([100], kernels.device) | dict(max_seq_len=2048)
    whole |= {name: whole[name].abs() * 200 + 10 for name in "qk"}
    assert_float16_holds_the_range(DELTA, as_delta(whole, 5)[0], dout=torch.randn(5, 1, 16))


@pytest.mark.cuda
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("new", [1, 300])
def test_one_user_fills_the_gpu_and_gets_the_same_bits_every_time(size, new, poisoned):
    whole = batch([8000], "cuda", targets=[new], heads=4, sizes=(size, size), dtype=torch.bfloat16)
    sms = torch.cuda.get_device_properties("cuda").multi_processor_count
    for sample, arguments in ((DELTA, as_delta(whole, new)[0]), (PAGED, paged(whole, [new], 64))):
        assert 4 * sum(parts_of(sample, arguments)) > 0.75 * sms
        first = call(sample.op, arguments)
        exact = call(sample.op, map_floats(torch.Tensor.double, arguments))  # the oracle would take gigabytes
        assert (first[0] - exact[0]).abs().max() <= torch.finfo(torch.bfloat16).eps * exact[0].abs().max()
        for _ in range(20):
            assert_same(call(sample.op, arguments), first)
