"""Checks of attention that one wrong pair fails, the masks to try them on, and float16's range."""

import hypothesis.strategies as st
import pytest
import table
import torch
from attention_inputs import MHA, PAGED, batch, indices, random_ranges, with_biases
from compare import call, map_floats, run
from pages import new_rows, paged


def visits(arguments, sample=MHA):
    """With all scores equal, each row of out, dq, dk and dv is a sum over exactly the allowed pairs.

    Small random integers keep those sums exact, so one wrong pair changes them.
    """
    generator = torch.Generator().manual_seed(0)

    def integers(like, _=0):
        return torch.randint(-2, 3, like.shape, generator=generator).to(like)

    q_name = "q" if sample is MHA else "delta_q"
    q, k = integers(arguments[q_name]), integers(arguments["k"])
    q[..., 0], k[..., 0], q[..., 1:8], k[..., 8:] = 4, 8, 0, 0  # every score is 32: silu is 32, its slope 1
    arguments = arguments | {q_name: q} | dict(k=k, v=integers(arguments["v"]), alpha=1.0, max_seq_len=32)
    dout = integers(q.new_empty(len(q), *arguments["v"].shape[1:]))
    got = run(sample, arguments, cotangent=lambda result, _: dout.to(result))
    exact = arguments | {name: arguments[name].double() for name in (q_name, "k", "v")}
    want = run(sample, exact, sample.oracle, cotangent=lambda result, _: dout.to(result))
    # The only error is the result's own rounding, far below one pair's share of 1/32 or more.
    torch.testing.assert_close(got, want, check_dtype=False, rtol=2**-11, atol=1e-6)


@st.composite
def masks(draw, block, step):
    near_an_edge = st.builds(
        lambda tiles, size, off: max(tiles * size + off, 0),
        st.integers(0, 3),
        st.sampled_from([step, block]),
        st.integers(-2, 2),
    )
    lengths = draw(st.lists(near_an_edge, min_size=1, max_size=2))
    option = st.just(0) | near_an_edge | st.integers(1, 6)
    return dict(
        lengths=lengths,
        targets=draw(st.none() | st.tuples(*[option] * len(lengths))),
        padding=draw(st.sampled_from([0, 3])),
        causal=draw(st.booleans()),
        max_attn_len=draw(option),
        contextual_seq_len=draw(option),
        min_full_attn_seq_len=draw(option),
    )


def query_counts(lengths):
    """Any, but often few or nearly all."""

    def count(length):
        few = st.integers(0, min(length, 3))
        return st.integers(0, length) | few | few.map(lambda left_out: length - left_out)

    return st.tuples(*map(count, lengths))


def attend(arguments):
    return call(PAGED.op, arguments)[0]


def countable(whole):
    """Every score is at least 32, where silu is the identity. So small integers keep all sums exact."""
    data = table.Data(device=whole["k"].device)
    exact = {name: torch.ones_like(whole[name]) for name in "qk"} | dict(alpha=2.0, max_seq_len=32)
    exact["k"] += data.integers(0, 2, *whole["k"].shape)
    exact["v"] = data.integers(-2, 3, *whole["v"].shape).to(whole["v"])
    tables = whole.keys() & {"position_bias", "time_bias"}
    return whole | exact | {name: data.integers(0, 30, len(whole[name])).float() for name in sorted(tables)}


def assert_counts_the_pairs(whole, rows, got):
    """One pair's share is 1/32 or more, and the only error is the result's own rounding."""
    (want,) = call(MHA.oracle, map_floats(torch.Tensor.double, whole))
    torch.testing.assert_close(got.double(), want[rows], rtol=torch.finfo(got.dtype).eps / 2, atol=1e-6)


@st.composite
def requests(draw, device, block, step):
    near_an_edge = st.builds(
        lambda tiles, size, off: max(tiles * size + off, 0),
        st.integers(0, 2),
        st.sampled_from([step, block]),
        st.integers(-2, 2),
    )
    counts = draw(st.lists(st.tuples(near_an_edge, near_an_edge), min_size=1, max_size=3))
    option, new = st.just(0) | near_an_edge | st.integers(1, 6), [count for _, count in counts]
    whole = batch(
        [sum(pair) for pair in counts],
        device,
        targets=draw(st.none() | st.tuples(*[st.integers(0, count) for count in new])),
        heads=2,
        max_attn_len=draw(option),
        contextual_seq_len=draw(option),
        min_full_attn_seq_len=draw(option),
    )
    if draw(st.booleans()):
        whole["key_ranges"] = random_ranges(indices(whole), 2, seed=draw(st.integers(0, 99)), edge=step)
    if draw(st.booleans()):
        whole = with_biases(whole)
    return countable(whole), new, draw(st.sampled_from([1, 7, step, 2 * step]))


def check_request(whole, new, page_size):
    out = attend(paged(whole, new, page_size, padding=3))
    assert_counts_the_pairs(whole, new_rows(whole["seq_offsets"], new), out[:-3])
    assert not out[-3:].any()


# NumPy, which runs the interpreter, says so.
first_attempt_overflows = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")


def assert_float16_holds_the_range(sample, arguments, dout):
    """Eager float16 overflows here, so each token is judged against float64, by its own largest value."""
    options = dict(cotangent=lambda result, _: dout.to(result))
    got = run(sample, arguments, **options)
    for name, want in run(
        sample, map_floats(torch.Tensor.double, arguments), sample.oracle, **options
    ).items():
        largest = want.flatten(1).abs().amax(1)
        errors = (got[name] - want).flatten(1).abs().amax(1)
        assert (errors <= 2**-8 * largest + 2**-24).all(), f"{name}: off by {(errors / largest).max():.2e}"
