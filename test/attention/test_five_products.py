"""Backward in five products, which adds the terms of dq in an order of its own."""

import functools
import random

import hopper_inputs
import hypothesis.strategies as st
import pytest
import table
import torch
import triton
import triton.language as tl
from attention_inputs import LAYER, MHA, batch, sized
from compare import assert_accurate, assert_same, ones, run
from cuda_graphs import capture
from hopper_inputs import needs_hopper, noise, random_batch
from hypothesis import HealthCheck, given, settings
from launches import attention_kernel, five_products, recorded_launches

from benchmarks.measure import peak_megabytes
from torchnorm_ops.kernels.attention.hopper.order import turn_at
from torchnorm_ops.kernels.attention.tile.mask import rule_type
from torchnorm_ops.kernels.attention.tile.projection import prepare_finish_dq, projection_arguments
from torchnorm_ops.kernels.attention.tile.schedule import index_at, query_schedule, with_head_last
from torchnorm_ops.kernels.attention.work import plan
from torchnorm_ops.kernels.runtime.device import device_of
from torchnorm_ops.library import kernel_op
from torchnorm_ops.meta.hstu.attention import Forward

pytestmark = pytest.mark.usefixtures("ends_if_it_hangs")
BF16 = torch.bfloat16
ordinary = functools.partial(hopper_inputs.ordinary, heads=5)  # fewer than four take seven products


@pytest.fixture(autouse=True)
def serves_small_batches_too():
    with attention_kernel(hopper=True), five_products():
        yield


@triton.jit(do_not_specialize=["length", "targets", "context", "window"])
def list_turns(turns_ptr, length, targets, context, window):
    """turns[block, tile] = its own and the next, for blocks of 4 keys and tiles of 2 queries."""
    rule, first_key = rule_type()(length, targets, context, window, None), 4 * tl.program_id(0)
    schedule = with_head_last(query_schedule(first_key, None, rule, 4, 2, True))
    for step in range(schedule.steps):
        first = index_at(step, schedule, 2)
        own, following = turn_at(first, first_key, rule, 4, 2)
        pair = turns_ptr + tl.program_id(0) * 2 * tl.cdiv(length, 2) + first
        tl.store(pair, own)
        tl.store(pair + 1, following)


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(length=st.integers(1, 26), data=st.data())
def test_every_turn_is_passed_to_the_next_block_that_waits(length, data, kernels):
    """Or the GPU would hang."""
    targets = data.draw(st.integers(0, length))
    context, window = [data.draw(st.none() | st.integers(1, 14)) for _ in range(2)]
    turns = torch.full((triton.cdiv(length, 4), triton.cdiv(length, 2), 2), -1, device=kernels.device)
    list_turns[(len(turns),)](turns, length, targets, context, window)
    for of_tile in turns.flip(0).transpose(0, 1).tolist():
        own, following = zip(*[pair for pair in of_tile if pair[0] >= 0], strict=True)
        assert (*own, 0) == (0, *following)
        assert len(set(own)) == len(own)


@pytest.mark.parametrize("count", [0, 3, 70])
def test_the_plan_deals_each_sequence_from_its_end_and_the_longest_first(count, kernels, poisoned):
    lengths = [random.Random(n).choice([0, 1, 16, 17, 64, 90]) for n in range(count)]
    q, offsets = map(batch(lengths, kernels.device, padding=20).get, ("q", "seq_offsets"))
    a = Forward(q, q, q, offsets, num_targets=None, alpha=1.0, max_seq_len=1)
    planner = plan.Planner(a, device_of(q), block=16, step=8, as_keys=True, by_sequence=True)
    entries = planner.plan(a, kernel_op.empty_on(q.device)).entries
    found = entries[:, [plan.LENGTH.value, plan.START.value, plan.FIRST_KEY.value]].tolist()
    by_length = sorted(zip([*lengths, 20], offsets.tolist(), strict=True), key=lambda pair: -pair[0])
    want = [[length, start, first] for length, start in by_length for first in range(0, length, 16)[::-1]]
    assert [entry for entry in found if entry[0]] == want
    places = [place for place, entry in enumerate(found) if entry[0] and entry[2]]
    assert all(found[place + 1][2] == found[place][2] - 16 for place in places)  # with no empty slot between


@pytest.mark.parametrize("has_silu", [False, True])
def test_the_layers_dq_is_finished_afterwards(has_silu, kernels):
    before_silu, dvqk = torch.randn(2, 37, 3 * (8 + 2 * 24), dtype=torch.float16, device=kernels.device)
    columns, want = slice(3 * 8, 3 * (8 + 24)), dvqk.clone()
    if has_silu:
        want[:, columns] = torch.ops.aten.silu_backward(dvqk.float(), before_silu.float())[:, columns]
    dq = dvqk[:, columns].unflatten(1, (3, 24))
    arguments = projection_arguments(
        before_silu if has_silu else None, want[0], 4, kernel_op.empty_on(dq.device)
    )
    prepare_finish_dq(device_of(dq), dq, v_size=8, block=16)(dq, arguments)
    torch.testing.assert_close(dvqk, want)
    sums = torch.zeros_like(want[0], dtype=torch.float32).slice_scatter(
        dq.float().sum(0).flatten(), 0, 24, 96
    )
    torch.testing.assert_close(arguments["partials_ptr"].sum(0), sums)


def in_five(sample, arguments, **options):
    with recorded_launches() as launches:
        found = run(sample, arguments, **options)
    assert sum(launch.arguments.get("cells_ptr") is not None for launch in launches) == 1
    return found


def in_seven(arguments, **options):
    with attention_kernel(hopper=False):
        return run(MHA, arguments, **options)


def small_integers(like, _=0):
    generator = torch.Generator(like.device).manual_seed(like.shape[2])
    return torch.empty_like(like).random_(-2, 3, generator=generator)


def with_exact_sums(arguments):
    """Every score is 32, where silu's slope is 1. So all terms are integers, and their order is no matter."""
    q, k, v = [small_integers(arguments[name]).roll(n, 0) for n, name in enumerate("qkv")]
    q[..., 0], k[..., 0], q[..., 1:8], k[..., 8:] = 4, 8, 0, 0
    return arguments | dict(q=q, k=k, v=v, alpha=1.0)


@needs_hopper
@pytest.mark.release
@pytest.mark.parametrize(
    ("sizes", "heads", "options"),
    [
        ((128, 128), 4, ""),
        ((128, 128), 5, "tc"),
        ((128, 128), 4, "tC"),
        ((96, 80), 7, "tw"),
        ((72, 128), 8, "w"),
    ],
    ids=str,
)
def test_random_batches(sizes, heads, options, poisoned):
    draw = random.Random(options)
    for _ in range(40):
        arguments = random_batch(draw, sizes, BF16, options, heads)
        exact = with_exact_sums(arguments)
        assert_same(in_five(MHA, exact, cotangent=small_integers), in_seven(exact, cotangent=small_integers))
        got, want = in_five(MHA, arguments, cotangent=noise), in_seven(arguments, cotangent=noise)
        assert_same(got, in_five(MHA, arguments, cotangent=noise))
        for name, value in want.items():
            is_reordered = name == "dq" or (name != "result 0" and "c" in options.lower())
            assert (got[name] - value).norm() <= is_reordered * 2**-10 * value.norm(), name


@needs_hopper
def test_it_is_accurate():
    arguments = ordinary([1500, 333])
    assert_accurate(MHA, arguments, in_five(MHA, arguments))


@needs_hopper
@pytest.mark.parametrize("lengths", [[20_000], [9000, 1, 7000, 0, 16_384]], ids=str)
def test_long_chains_of_turns(lengths, poisoned):
    exact = with_exact_sums(ordinary(lengths))
    assert_same(in_five(MHA, exact, cotangent=small_integers), in_seven(exact, cotangent=small_integers))


@needs_hopper
def test_nan_stays_in_its_sequence_and_padding_is_zero(poisoned):
    arguments = ordinary(padding=200)
    clean = in_five(MHA, arguments)
    for name in "qkv":
        arguments[name][300:817] = arguments[name][947:] = torch.nan
    for name, value in in_five(MHA, arguments).items():
        assert_same((value[:300], value[817:]), (clean[name][:300], clean[name][817:]))
        assert not value[947:].any()


@needs_hopper
@pytest.mark.parametrize(
    ("sizes", "flags"), [((128, 128), ()), ((96, 128), ("silu_qkv", "contextual_seq_len"))], ids=str
)
def test_it_takes_the_layers_silu_and_bias_in_passing(sizes, flags, poisoned):
    sample = table.Sample(LAYER)
    arguments = sized(6, *sizes, *flags, tokens=1000, width=64, dtype=BF16, device="cuda")
    arguments |= dict(seq_offsets=torch.tensor([0, 300, 300, 817, 947]).cuda(), scaling_seqlen=512)
    assert_accurate(sample, arguments, found := in_five(sample, arguments))
    assert_same(found, in_five(sample, arguments))


@needs_hopper
def test_a_graph_replays_on_new_lengths():
    arguments = ordinary()
    graph, captured = capture(lambda: run(MHA, arguments, cotangent=ones))
    for offsets in ([0, 1, 700, 700, 800], [0, 947, 947, 947, 947]):
        arguments["seq_offsets"].copy_(torch.tensor(offsets))
        graph.replay()
        assert_same(captured, in_five(MHA, arguments, cotangent=ones))


@needs_hopper
def test_concurrent_streams():
    arguments = ordinary([3000, 500] * 4)
    want, found = in_five(MHA, arguments, cotangent=noise), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(4)] * 4:
        with torch.cuda.stream(stream):
            found.append(run(MHA, arguments, cotangent=noise))
    torch.cuda.synchronize()
    assert_same(found, [want] * 16)


@needs_hopper
def test_a_part_of_the_gpu():
    """Most programs cannot start until others have ended."""
    arguments = ordinary([3000, 500] * 4)
    want, context = (
        in_five(MHA, arguments, cotangent=noise),
        torch.cuda.green_contexts.GreenContext.create(num_sms=8, device_id=0),
    )
    torch.cuda.synchronize()
    context.set_context()
    try:
        with torch.autograd.set_multithreading_enabled(False):  # or backward would run outside the context
            found = in_five(MHA, arguments, cotangent=noise)
        torch.cuda.current_stream().synchronize()
    finally:
        context.pop_context()
    assert_same(found, want)


@needs_hopper
@pytest.mark.parametrize(
    ("sizes", "flags"),
    [
        ((4, 128, 128), ()),
        ((4, 128, 128), tuple(table.RECOMPUTE_IN_LAYER)),
        ((8, 72, 72), ("silu_qkv",)),
        ((7, 128, 80), ()),
    ],
    ids=str,
)
def test_the_scratch_hardly_raises_the_layers_peak(sizes, flags):
    arguments = sized(*sizes, *flags, tokens=16384, width=512, dtype=BF16, device="cuda")
    arguments |= dict(seq_offsets=torch.tensor([0, 7000, 16384]).cuda(), scaling_seqlen=8192)

    def peak(five):
        with five_products(five):
            return peak_megabytes(lambda: run(table.Sample(LAYER), arguments, cotangent=noise))

    in_five(table.Sample(LAYER), arguments)
    assert peak(five=True) <= 1.05 * peak(five=False)
