"""Attention and the layer for each sequence's last rows. test_hopper.py holds the Hopper kernel to these."""

import hypothesis.strategies as st
import pytest
import table
import torch
from attention_checks import (
    assert_float16_holds_the_range,
    first_attempt_overflows,
    masks,
    query_counts,
    visits,
)
from attention_inputs import (
    DELTA,
    LAST_ROWS,
    batch,
    indices,
    last_queries,
    outgrowing_ranges,
    random_ranges,
    with_biases,
)
from compare import assert_accurate, assert_same, call, cotangent, run
from hypothesis import HealthCheck, given, settings
from launches import attention_kernel
from torch.utils.flop_counter import FlopCounterMode

ops = torch.ops.normops
examples = settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(autouse=True)
def triton_kernels():
    with attention_kernel(hopper=False):
        yield


def drawn(data, device, block, step, ranges=0):
    mask = data.draw(masks(block, step))
    del mask["causal"]
    whole = batch(device=device, **mask)
    if ranges:
        whole["key_ranges"] = random_ranges(indices(whole), ranges, data.draw(st.integers(0, 99)), edge=step)
    return last_queries(
        whole, data.draw(query_counts(mask["lengths"])), padding=data.draw(st.sampled_from([0, 5]))
    )


@pytest.mark.crossing(tile=[(32, 16)])
@pytest.mark.parametrize("ranges", [0, 2])
@examples
@given(data=st.data())
def test_the_kernels_mask(data, ranges, tile, kernels, poisoned):
    visits(drawn(data, kernels.device, *tile, ranges), DELTA)


@settings(max_examples=100)
@given(data=st.data(), ranges=st.integers(0, 2))
def test_the_references_mask(data, ranges):
    visits(drawn(data, "cpu", 8, 4, ranges), DELTA)


@pytest.mark.parametrize("window", [0, 3])
def test_queries_that_start_within_the_context(window, backend, poisoned):
    mask = dict(contextual_seq_len=6, max_attn_len=window, min_full_attn_seq_len=2, targets=[2] * 5)
    visits(last_queries(batch([70, 70, 70, 6, 5], backend.device, **mask), [70, 67, 64, 3, 5]), DELTA)


@pytest.mark.parametrize("count", [1, 33, 65])
def test_equally_many_queries_need_no_offsets(count, backend, poisoned):
    whole = batch([65, 130, 70], backend.device, targets=[1, 0, 40], padding=3, contextual_seq_len=2)
    arguments = last_queries(whole, [count] * 3)
    del arguments["query_offsets"]
    visits(arguments, DELTA)


@pytest.mark.parametrize(
    ("lengths", "counts"), [([], []), ([0, 0], [0, 0]), ([9, 70], [0, 0]), ([9, 0, 70], [0, 0, 1])], ids=str
)
@pytest.mark.parametrize("padding", [0, 70])
def test_keys_without_queries_and_the_padding_get_zeros(lengths, counts, padding, backend, poisoned):
    arguments = last_queries(with_biases(batch(lengths, backend.device, padding=2)), counts, padding)
    found, queries = run(DELTA, arguments), sum(counts)
    assert not found["result 0"][queries:].any()
    assert not found["ddelta_q"][queries:].any()
    for name in ("dk", "dv"):
        seen = found[name].flatten(1).any(1).nonzero().flatten().tolist()
        assert seen == (list(range(9, 79)) if queries else [])
    assert found["dtime_bias"].any() == found["dposition_bias"].any() == bool(queries)


def test_no_nan_reaches_a_sequence_from_its_neighbors(backend):
    arguments = last_queries(batch([40, 50, 40], backend.device, padding=4), [3, 5, 3], padding=4)
    rows = dict(delta_q=slice(3, 8), k=slice(40, 90), v=slice(40, 90))

    def among_nans(tensor, own):
        return torch.full_like(tensor, torch.nan).slice_scatter(tensor[own], 0, own.start, own.stop)

    want = run(DELTA, arguments)
    got = run(
        DELTA,
        arguments | {name: among_nans(arguments[name], own) for name, own in rows.items()},
        cotangent=lambda result, _: among_nans(cotangent(result), rows["delta_q"]),
    )
    for name, own in {"result 0": rows["delta_q"], **{f"d{name}": own for name, own in rows.items()}}.items():
        assert_same(got[name][own], want[name][own])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sizes", [(16, 24), (64, 64), (200, 136)], ids=str)
def test_every_gradient_with_the_biases(sizes, dtype, backend, poisoned):
    mask = dict(targets=[3, 0, 9], contextual_seq_len=4, heads=2, sizes=sizes, dtype=dtype)
    whole = with_biases(batch([150, 20, 70], backend.device, padding=1, **mask))
    assert_accurate(DELTA, last_queries(whole, [70, 0, 69], padding=3))


@pytest.mark.parametrize("trained", ["delta_q", "k", "v"])
def test_one_gradient_alone(trained, backend, poisoned):
    arguments = last_queries(batch([90, 33], backend.device), [7, 33], padding=2)
    want = run(DELTA, arguments)[f"d{trained}"]
    (out,) = call(DELTA.op, arguments | {trained: (leaf := arguments[trained].clone().requires_grad_())})
    assert_same(torch.autograd.grad(out, leaf, cotangent(out))[0], want)


@pytest.mark.cuda
def test_lists_that_outgrow_their_room(kernels):
    whole = batch([length := 12_001], kernels.device)
    whole["key_ranges"] = outgrowing_ranges(indices(whole), length)
    visits(last_queries(whole, [11_500]), DELTA)


@first_attempt_overflows
def test_float16_holds_the_range(kernels):
    arguments = last_queries(batch([100, 40], kernels.device), [40, 3]) | dict(max_seq_len=2**14)
    arguments["v"] *= 300
    assert_float16_holds_the_range(DELTA, arguments, 300 * torch.randn(43, 1, 16))


# The layer


def sliced(query_offsets, query_rows, **arguments):
    offsets = arguments["seq_offsets"]
    starts = offsets.diff() - query_offsets.diff()
    return ops.slice_2D_jagged(ops.hstu_layer(**arguments), offsets, starts, query_offsets, query_rows)


def layer_arguments(flags, device, counts=(0, 2, 6), padding=2, **options):
    offsets = table.offsets_of(torch.tensor(counts, device=device))
    arguments = table.Sample(LAST_ROWS, flags)(device=device, **options)
    return arguments | dict(query_offsets=offsets, query_rows=sum(counts) + padding)


@pytest.mark.parametrize("flags", [(), LAST_ROWS.rich, ("causal", "max_attn_len", "key_ranges")], ids=len)
@pytest.mark.parametrize("counts", [(0, 0, 0), (0, 1, 1), (0, 0, 5), (0, 7, 6)], ids=str)
def test_the_layer_gives_a_slice_of_the_whole(flags, counts, backend, poisoned):
    arguments = layer_arguments((*flags, "training"), backend.device, counts)
    sample = table.Sample(LAST_ROWS)
    torch.testing.assert_close(run(sample, arguments), run(sample, arguments, sliced), rtol=1e-4, atol=1e-4)


@pytest.mark.crossing(flag=["silu_qkv"])
@pytest.mark.parametrize("flag", LAST_ROWS.flags)
@pytest.mark.parametrize("others", [(), LAST_ROWS.rich], ids=len)
def test_in_float16_it_differs_from_that_slice_by_a_rounding(flag, others, backend):
    flags = [name for name in LAST_ROWS.flags if (name == flag) != (name in others) or name == "training"]
    arguments = layer_arguments(flags, backend.device, counts=(0, 2, 5), dtype=torch.float16)
    got, want = [run(table.Sample(LAST_ROWS), arguments, function) for function in (None, sliced)]
    for name, value in want.items():
        assert (got[name] - value).float().norm() <= 2 * 2**-10 * value.float().norm(), name


def test_the_layers_padding_is_zero_whatever_its_gradient(backend):
    sample = table.Sample(LAST_ROWS)
    arguments = layer_arguments(LAST_ROWS.rich, backend.device)

    def with_nans(result, _):
        return cotangent(result).index_fill(0, torch.tensor([8, 9], device=result.device), torch.nan)

    found = run(sample, arguments, cotangent=with_nans)
    assert not found["result 0"][8:].any()
    assert_same(found, run(sample, arguments))


@pytest.mark.parametrize("flag", table.RECOMPUTE_IN_LAYER)
def test_a_recompute_flag_saves_less_and_changes_no_value(flag, backend):
    def saved_bytes(arguments):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            return run(table.Sample(LAST_ROWS), arguments), sum(sizes)

    arguments = layer_arguments(("silu_qkv",), backend.device)
    (want, more), (got, fewer) = saved_bytes(arguments), saved_bytes(arguments | {flag: True})
    assert_same(got, want)
    # Of 15 tokens and 10 queries: x has 24 columns, each half of the projection 14, q 8, and y 18.
    expected = dict(recompute_normed_x=15 * 24, recompute_uvqk=15 * 28 + 10 * 22, recompute_y=10 * 18)
    assert more - fewer == 4 * expected[flag]


def test_the_layer_without_tokens(backend):
    arguments = layer_arguments(("output_bias",), backend.device, counts=(0, 0), lead=(0,))
    found = run(table.Sample(LAST_ROWS), arguments)
    assert found["result 0"].shape == (2, 24)
    assert not any(value.any() for value in found.values())


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.release)])
def test_forgetting_query_rows_is_an_error(compiled):
    def layer(arguments):
        return ops.hstu_layer(**arguments)

    layer = torch.compile(layer, fullgraph=True) if compiled else layer
    assert layer(layer_arguments((), "cpu", counts=(0, 0, 0), padding=0)).shape == (0, 24)
    arguments = layer_arguments((), "cpu")
    del arguments["query_rows"]
    with pytest.raises(RuntimeError, match="query_offsets must end within query_rows"):
        layer(arguments)


def test_the_layers_flops_follow_its_queries(device):
    with FlopCounterMode(display=False) as counter:
        run(table.Sample(LAST_ROWS), layer_arguments((), device, counts=(0, 2, 1), padding=0))
    # Each product is done three times. There are 15 tokens, 3 queries, and 2·7 + 1·6 pairs.
    products = (15 + 3) * 24 * 14 + 3 * 18 * 24
    assert counter.get_total_flops() == 2 * (3 * products + 20 * 2 * (7 + 18))
