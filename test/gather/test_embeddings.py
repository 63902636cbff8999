"""Position and time embeddings."""

import pytest
import torch
from compare import assert_accurate, assert_same, call, ones, run
from gather_inputs import EMBED, embedded, offsets_of
from interpreter import programs_in_reverse
from table import SEED

ops = torch.ops.normops


def rows_chosen(lengths, device, **options):
    """Each token's row of a table of 8."""
    x, table = torch.zeros(sum(lengths), 1, device=device), torch.arange(8.0, device=device)[:, None]
    options = {name: torch.tensor(v, device=device) if type(v) is list else v for name, v in options.items()}
    if "timestamps" in options:
        options["time_weight"], table = table[: len(options["time_boundaries"]) + 1], table * 0
    return ops.add_position_embeddings(x, offsets_of(lengths, device), table, **options).flatten().tolist()


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({}, [0, 1, 2, 3, 4, 0, 1]),
        (dict(num_targets=[2, 9]), [0, 1, 2, 3, 3, 0, 0]),
        (dict(num_targets=[2, 0], cache_lengths=[5, 2**63 - 1]), [5, 6, 7, 7, 7, 7, 7]),
        (dict(from_end=True), [5, 4, 3, 2, 1, 2, 1]),
        (dict(from_end=True, num_targets=[2, 0]), [3, 2, 1, 0, 0, 2, 1]),
        (dict(from_end=True, num_targets=[1, 0], contextual_seq_len=2), [0, 1, 4, 3, 2, 0, 1]),
        (dict(from_end=True, contextual_seq_len=1, num_targets=[0, 5]), [0, 5, 4, 3, 2, 0, 1]),
    ],
)
def test_positions(options, want, backend):
    assert rows_chosen([5, 2], backend.device, **options) == want


@pytest.mark.parametrize(
    ("boundaries", "query_times", "want"),
    [
        ([1, 60, 60, 240], None, [4, 3, 3, 1, 0, 1, 0]),
        ([1, 60, 60, 240], [0, 58], [1, 0, 0, 0, 0, 3, 1]),
        ([-(2**63), 2**63 - 1], None, [1] * 7),
    ],
)
def test_time_bins(boundaries, query_times, want, backend):
    """Far from 0, where a float32 could not tell the times apart."""
    times = [2**60 + time for time in (-10, 1, 170, 171, 230, -2, 3)]
    now = None if query_times is None else [2**60 + time for time in query_times]
    options = dict(time_boundaries=boundaries, timestamps=times, query_times=now)
    assert rows_chosen([5, 2], backend.device, **options) == want


@pytest.mark.parametrize("count", [0, 1, 4096])
def test_any_number_of_boundaries(count, backend):
    arguments = embedded([9, 0, 4], backend.device)
    boundaries = torch.randint(-99, 99, (count,), device=backend.device).sort().values
    arguments |= dict(
        time_boundaries=boundaries, time_weight=torch.randn(count + 1, 8, device=backend.device)
    )
    if count > 1 and backend.name == "interpreter":  # whose time goes by the program, one for each table row
        assert_same(call(EMBED.op, arguments), call(EMBED.oracle, arguments))
    else:
        assert_accurate(EMBED, arguments)


@pytest.mark.crossing(width=[1, 300], dtype=[torch.float32])
@pytest.mark.parametrize("width", [1, 7, 16, 24, 50, 128, 200, 300, 512, 1024, 2048, 5001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_width(width, dtype, backend, poisoned):
    options = dict(dtype=dtype, padding=3, alpha=2.0, dropout_ratio=0.25, seed=SEED)
    assert_accurate(EMBED, embedded([17, 0, 9], backend.device, width, **options))


@pytest.mark.crossing(lengths=[[63, 64, 65, 127, 128, 129]])
@pytest.mark.parametrize("lengths", [[63, 64, 65, 127, 128, 129], [4096 + 5], [30, 3 * 4096 + 70]], ids=str)
def test_many_tokens_share_the_last_row(lengths, backend, poisoned):
    """Their sum is made of single terms, and of small and large pieces."""
    arguments = embedded(lengths, backend.device, padding=5, dropout_ratio=0.25, seed=SEED)
    found = run(EMBED, arguments)
    assert_accurate(EMBED, arguments, found)
    counts = run(EMBED, arguments | dict(dropout_ratio=0.0), cotangent=ones)["dposition_weight"][:, 0]
    assert counts.tolist() == [len(lengths)] * 5 + [sum(lengths) - 5 * len(lengths)]
    with programs_in_reverse():
        assert_same(run(EMBED, arguments), found)


def test_padding_and_unused_rows_may_hold_anything(backend, poisoned):
    arguments = embedded([3, 0, 2], backend.device, padding=2)
    want = run(EMBED, arguments, cotangent=ones)
    arguments["x"][5:] = arguments["position_weight"][3:] = torch.nan
    assert_same(run(EMBED, arguments, cotangent=lambda out, _: arguments["x"] * 0 + 1), want)
    assert not want["result 0"][5:].any()
    assert not want["dposition_weight"][3:].any()


def test_without_sequences_all_is_padding(backend, poisoned):
    assert not any(found.any() for found in run(EMBED, embedded([], backend.device, padding=3)).values())


def test_rows_2_to_the_30_elements_apart(backend):
    buffer = torch.empty(2**31 + 64, dtype=torch.float16, device=backend.device)
    arguments = embedded([3], backend.device, positions=3, dtype=torch.float16)

    def far_apart(tensor, offset):
        view = buffer.as_strided((3, 8), (2**30, 1), offset)
        view.data.copy_(tensor)
        return view

    spread = {name: far_apart(arguments[name], 16 * i) for i, name in enumerate(("x", "position_weight"))}
    got = run(EMBED, arguments | spread, cotangent=lambda out, _: far_apart(arguments["x"], 32))
    assert_same(got, run(EMBED, arguments, cotangent=lambda out, _: arguments["x"]))


@pytest.mark.parametrize("bad", [-(2**63), -3, 99, 2**63 - 1])
@pytest.mark.parametrize("name", ["seq_offsets", "num_targets", "cache_lengths", "time_boundaries"])
def test_bad_values_stay_within_the_tables(name, bad, kernels, disarmed, poisoned):
    counts = {
        name: torch.ones(3, dtype=torch.int64, device=kernels.device)
        for name in ("num_targets", "cache_lengths")
    }
    arguments = embedded([3, 0, 2], kernels.device, **counts)
    arguments[name][1] = bad
    assert all(found.isfinite().all() for found in run(EMBED, arguments).values())
