"""Attention's relative bias, and the gradients of its tables."""

import bisect

import hypothesis.strategies as st
import pytest
import table
import torch
import torch.nn.functional as F
from attention_checks import masks
from attention_inputs import BOUNDARIES, DELTA, INT64, MHA, NOW, batch, indices, random_ranges, with_biases
from compare import assert_accurate, assert_same, call, cotangent, ones, run
from cuda_graphs import capture
from hypothesis import HealthCheck, given, settings
from launches import recorded_launches

from torchnorm_ops import internals


@pytest.fixture
def bias_grids():
    """In place of conftest.py's, so that these tests have the grids that a GPU gets."""


@pytest.mark.crossing(size=[25], dtype=[torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [8, 16, 25, 32, 50, 64, 128, 256])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_head_sizes(size, dtype, backend, poisoned):
    arguments = batch([70, 0, 5], backend.device, padding=2, heads=2, sizes=(size, size), dtype=dtype)
    assert_accurate(MHA, with_biases(arguments))


@pytest.mark.crossing(dtype=[torch.float64])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_the_tables_have_dtypes_of_their_own(dtype, backend):
    assert_accurate(MHA, with_biases(batch([37], backend.device), dtype=dtype))


def counts_pairs(arguments):
    """Every score is at least 32, where silu is the identity. So small integers keep all sums exact."""
    data = table.Data(device=arguments["k"].device)
    exact = dict(
        q=torch.ones_like(arguments["q"]), k=torch.ones_like(arguments["k"]), alpha=2.0, max_seq_len=32
    )
    exact["v"] = data.integers(-2, 3, *arguments["v"].shape).to(arguments["v"])
    for name in ("position_bias", "time_bias"):
        exact[name] = data.integers(0, 30, len(arguments[name])).float()
    dout = data.integers(-2, 3, *arguments["v"].shape)
    options = dict(cotangent=lambda result, _: dout.to(result))
    got = run(MHA, arguments | exact, **options)
    doubled = {name: value.double() for name, value in exact.items() if torch.is_tensor(value)}
    want = run(MHA, arguments | exact | doubled, MHA.oracle, **options)
    for name, value in want.items():  # one pair's share is 1/32 or more
        torch.testing.assert_close(
            got[name].double(), value, rtol=torch.finfo(got[name].dtype).eps, atol=1e-5
        )


@pytest.mark.crossing(backend=["reference"])
@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(mask=masks(32, 32), reach=st.sampled_from([0, 1, 40, 64, 300]), ranges=st.integers(0, 1))
def test_each_pair_reads_and_trains_its_own_entries(mask, reach, ranges, backend, poisoned):
    arguments = with_biases(batch(device=backend.device, **mask), reach)
    if ranges:
        arguments["key_ranges"] = random_ranges(indices(arguments), 2, seed=reach)
    counts_pairs(arguments)


@pytest.mark.crossing(name=["the paper's", "repeated and negative"])
@pytest.mark.parametrize("name", BOUNDARIES)
def test_differences_on_each_side_of_every_boundary(name, backend, poisoned):
    """Each query sees only itself, so its result shows one bucket."""
    boundaries = BOUNDARIES[name]
    chosen = boundaries if backend.name != "interpreter" else boundaries[:: len(boundaries) // 30 + 1]
    gaps = [min(max(boundary + off, 0), INT64.max) for boundary in [0, *chosen] for off in (-1, 0, 1)]
    differences = [*gaps, *(-gap for gap in gaps), INT64.min]
    key_times = [NOW if abs(difference) < 2**62 else 0 for difference in differences]
    arguments = batch([len(differences)], backend.device, sizes=(1, 1), dtype=torch.float32)
    arguments, i = with_biases(arguments, boundaries=boundaries), indices(arguments)
    arguments |= dict(q=0 * arguments["q"], v=arguments["v"] ** 0, max_seq_len=1, position_bias=None)
    arguments |= dict(
        key_ranges=torch.stack([i, i + 1], 1)[:, None],
        time_bias=32.0 + torch.arange(len(boundaries) + 1, device=backend.device),
        query_times=i.new_tensor([time + d for time, d in zip(key_times, differences, strict=True)]),
        key_times=i.new_tensor(key_times),
    )
    found = run(MHA, arguments, cotangent=ones)
    buckets = i.new_tensor([bisect.bisect_right(boundaries, abs(difference)) for difference in differences])
    assert_same(found["result 0"].flatten(), 32.0 + buckets)
    assert_same(found["dtime_bias"], buckets.bincount(minlength=len(boundaries) + 1).float())


def test_times_may_be_in_any_order(backend):
    arguments = with_biases(batch([70, 30], backend.device, causal=False))
    counts_pairs(
        arguments | {name: arguments[name][torch.randperm(100)] for name in ("query_times", "key_times")}
    )


@pytest.mark.crossing(count=[3])
@pytest.mark.parametrize("count", [3, 1024])
def test_kernels_stay_in_bounds_on_any_times_and_boundaries(count, kernels, disarmed, poisoned):
    def anything(size):
        values = torch.randint(INT64.min, INT64.max, (size,)) >> torch.randint(64, (size,))
        values[:2] = torch.tensor([INT64.max, INT64.min])
        return values.to(kernels.device)

    arguments = with_biases(batch([40], kernels.device), boundaries=anything(count).tolist())
    arguments |= dict(query_times=anything(40), key_times=anything(40))
    for name in ("position_bias", "time_bias"):  # each lies inside NaN, which would show if it were read
        arguments[name] = F.pad(arguments[name], (64, 64), value=torch.nan)[64:-64]
    assert all(value.isfinite().all() for value in run(MHA, arguments).values())


@pytest.mark.crossing(trained=["time_bias v"])
@pytest.mark.parametrize("trained", ["q k v", "position_bias", "time_bias v"])
def test_only_the_needed_gradients_are_computed(trained, kernels):
    arguments, names = with_biases(batch([37], kernels.device)), trained.split()
    want = run(MHA, arguments)
    inputs = [arguments[name].requires_grad_() for name in names]
    (out,) = call(MHA.op, arguments)
    with recorded_launches() as launches:
        assert_same(torch.autograd.grad(out, inputs, cotangent(out)), [want[f"d{name}"] for name in names])
    launched = {launch.name: launch.arguments for launch in launches}
    assert ("attention_backward" in launched) == ("v" in names)
    assert ("attention_table_gradients" in launched) == ("bias" in trained)
    for name in ("position", "time"):
        assert (launched.get("attention_table_gradients", {}).get(f"d{name}_ptr") is not None) == (
            name in trained
        )


@pytest.mark.parametrize("new", [1, 70])
def test_cached_queries_have_their_own_times(new, backend, poisoned):
    arguments = with_biases(batch([70, 133], backend.device, targets=[3, 9], padding=2, contextual_seq_len=4))
    rows = (arguments["seq_offsets"][1:, None] + torch.arange(-new, 0, device=backend.device)).flatten()
    (full,) = call(MHA.op, arguments)
    arguments |= dict(delta_q=arguments.pop("q")[rows], query_times=arguments["query_times"][rows])
    torch.testing.assert_close(call(DELTA.op, arguments)[0], full[rows])


def test_the_padding_reaches_no_table(backend, poisoned):
    arguments = with_biases(batch([9, 70], backend.device, padding=70, causal=False))
    clean = run(MHA, arguments)
    for name in "qkv":
        arguments[name][79:] = torch.nan
    assert_same(run(MHA, arguments), clean)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_the_gradients_are_repeatable(dtype):
    arguments = batch(
        [700, 333, 90] * 50, "cuda", targets=[20] * 150, heads=2, dtype=dtype, contextual_seq_len=3
    )
    arguments = with_biases(arguments, reach=199)
    first = run(MHA, arguments)
    for _ in range(3):
        assert_same(run(MHA, arguments), first)


@pytest.mark.parametrize("lengths", [[9, 0, 20], [0, 0]], ids=str)
def test_a_cpu_packages_padded_formula(lengths, monkeypatch):
    arguments = with_biases(batch(lengths, "cpu", targets=[2] * len(lengths), dtype=torch.float32))
    arguments["key_ranges"] = random_ranges(indices(arguments), 2, seed=1, edge=2)
    want = call(MHA.op, arguments)
    for name in ("is_traced", "building_aot_package"):
        monkeypatch.setattr(internals, name, lambda *_: True)
    torch.testing.assert_close(call(MHA.op, arguments), want)


def test_a_transforms_gradients_are_repeatable(device):
    arguments, threads = with_biases(batch([600], device, dtype=torch.float32)), torch.get_num_threads()
    tables = {name: arguments[name] for name in ("position_bias", "time_bias")}
    gradients = torch.func.grad(lambda tables: MHA.op(**arguments | tables).sum())
    torch.set_num_threads(4)
    try:
        assert_same(gradients(tables), gradients(tables))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.cuda
def test_more_tiles_than_programs():
    arguments = with_biases(batch([200, 333, 90] * 150, "cuda", targets=[0, 20, 3] * 150, heads=2), reach=199)
    exact = run(MHA, arguments | {name: arguments[name].double() for name in "qkv"})
    for name, value in run(MHA, arguments).items():
        assert (value - exact[name]).norm() < 2**-10 * exact[name].norm(), name


@pytest.mark.cuda
def test_memory_is_linear_in_the_length():
    def peak(length):
        arguments = with_biases(batch([length], "cuda"))
        arguments["key_ranges"] = random_ranges(indices(arguments), 4, seed=0)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run(MHA, arguments)
        return torch.cuda.max_memory_allocated() - before

    assert peak(2**17) < 2**17 * 1024


@pytest.mark.cuda
def test_a_graph_replays_on_new_values():
    arguments = with_biases(batch([70, 133], "cuda"))
    arguments["key_ranges"] = random_ranges(indices(arguments), 2, seed=0)
    graph, captured = capture(lambda: run(MHA, arguments, cotangent=ones))
    for boundaries in (torch.arange(128) + 1000, torch.arange(128) // 16):  # crowded cells, and then not
        arguments["time_boundaries"].copy_(boundaries)
        for name in ("position_bias", "time_bias", "key_ranges", "key_times"):
            arguments[name].add_(3)
        graph.replay()
        assert_same(captured, run(MHA, arguments, cotangent=ones))
