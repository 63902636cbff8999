"""The plain norms' own kernels for wide rows, on a Hopper GPU or with the interpreter's stand-in."""

import contextlib

import pytest
import table
import torch
from compare import Wrapped, assert_accurate, assert_same, cotangent, ones, run
from cuda_graphs import capture
from hopper_inputs import is_hopper, needs_hopper
from launches import count_of, recorded_launches
from layouts import far_apart, from_a_wider_tensor, misaligned, packed
from teams import interpreted_teams

from torchnorm_ops import backends
from torchnorm_ops.kernels.rows.tiling.rules import wide_backward
from torchnorm_ops.kernels.rows.tiling.work import Work
from torchnorm_ops.kernels.runtime.device import Device

HAS_CUDA = torch.cuda.is_available()
pytestmark = [
    pytest.mark.skipif(HAS_CUDA and not is_hopper, reason="needs a Hopper GPU, or the interpreter"),
    pytest.mark.usefixtures("teams", "ends_if_it_hangs"),
]
LAYER, RMS = table.entry("layer_norm"), table.entry("rms_norm")
SAMPLES = [
    table.Sample(LAYER),
    table.Sample(LAYER, ("weight", "bias")),
    table.Sample(RMS),
    table.Sample(RMS, ("weight_offset", "round_before_weight")),
]
PLAIN = SAMPLES[0]
SEVERAL_FOR_EACH_TEAM = 150 if HAS_CUDA else 5  # rows


@pytest.fixture
def teams(kernels):
    with contextlib.nullcontext() if HAS_CUDA else interpreted_teams():
        yield


def wide(sample=PLAIN, lead=(SEVERAL_FOR_EACH_TEAM,), width=32768, dtype=torch.float16):
    return sample(lead, width, dtype=dtype, device="cuda" if HAS_CUDA else "cpu")


def run_in_teams(sample, arguments, **options):
    with recorded_launches() as launches:
        got = run(sample, arguments, **options)
    names = [launch.name for launch in launches if "norm" in launch.name]
    assert names == ["wide_norm_forward", "wide_norm_backward"]
    return got


@pytest.mark.crossing(ops=["layer_norm", "rms_norm"], width=[16392])
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: "-".join((sample.name, *sample.flags)))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [16392, 28672, 32768, 32776, 45056, 53248, 65536])
def test_each_direction_takes_one_launch(sample, width, dtype, poisoned):
    for rows in (1, SEVERAL_FOR_EACH_TEAM):
        arguments = wide(sample, (rows,), width, dtype)
        assert_accurate(sample, arguments, run_in_teams(sample, arguments))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [12296, 14336, 16384])
def test_a_bias_brings_teams_at_a_smaller_width(width, dtype, poisoned):
    arguments = wide(width=width, dtype=dtype)
    with recorded_launches() as launches:
        assert_accurate(PLAIN, arguments)
    assert [launch.name for launch in launches if "norm" in launch.name] == [
        "norm_forward",
        "wide_norm_backward",
    ]


def test_no_rows_give_zero_gradients(poisoned):
    assert not any(value.any() for value in run(PLAIN, wide(lead=(0,))).values())


@pytest.mark.parametrize("layout", [from_a_wider_tensor, misaligned, packed])
def test_strided_rows_and_gradients(layout, poisoned):
    arguments = wide(lead=(SEVERAL_FOR_EACH_TEAM // 2, 3))  # on a GPU, enough for rows to be prefetched
    got = run_in_teams(
        PLAIN, arguments | dict(x=layout(arguments["x"])), cotangent=lambda y, _: layout(cotangent(y))
    )
    assert_accurate(PLAIN, arguments, got)


def test_offsets_beyond_32_bits():
    arguments = wide(lead=(3,))
    buffer = arguments["x"].new_empty(2**31 + 65536)
    spread = arguments | dict(x=far_apart(arguments["x"], buffer, 0))
    got = run_in_teams(PLAIN, spread, cotangent=lambda y, _: far_apart(cotangent(y), buffer, 32768))
    assert_accurate(PLAIN, arguments, got)


def test_float32_parameters():
    arguments = {name: value if name == "x" else value.float() for name, value in wide().items()}
    assert_accurate(PLAIN, arguments, run_in_teams(PLAIN, arguments))


def test_a_large_mean_does_not_reach_the_padding():
    arguments = wide(width=16392)
    arguments["x"] += 1000
    assert_accurate(PLAIN, arguments, run_in_teams(PLAIN, arguments))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [16392, 65528])
def test_equal_values_give_the_bias(width, dtype):
    arguments = wide(lead=(3,), width=width, dtype=dtype)
    arguments["x"][:] = torch.tensor([[1999.0], [0.1], [-777.7]])
    assert_same(PLAIN.op(**arguments), arguments["bias"].expand(3, -1))


@needs_hopper
def test_a_result_in_the_other_16_bit_dtype():
    arguments = wide() | dict(out_dtype=torch.bfloat16)
    assert_accurate(PLAIN, arguments, run_in_teams(PLAIN, arguments))


@pytest.mark.parametrize("name", ["x", "weight", "bias"])
def test_one_gradient_alone(name, poisoned):
    arguments = wide()
    want = run_in_teams(PLAIN, arguments)[f"d{name}"]
    arguments[name].requires_grad_()
    y = PLAIN.op(**arguments)
    y.backward(cotangent(y))
    torch.testing.assert_close(arguments[name].grad, want)


@pytest.mark.parametrize("work", [Work.LEAN, Work.AFFINE])
def test_a_gpu_without_room_for_a_team_gets_none(work):
    small = Device(sms=7, shared_bytes=227 * 1024, max_warps=32, nvidia=True, hopper=True)
    assert wide_backward(65536, work, 2, small) is None
    assert wide_backward(65536, work, 2, small._replace(sms=8)).in_teams


def test_they_can_be_turned_off(monkeypatch):
    monkeypatch.setattr(backends, "DISABLED", {"hopper_wide_norm"})
    with recorded_launches() as launches:
        assert_accurate(PLAIN, wide())
    assert (count_of("norm_forward", launches), count_of("norm_backward", launches)) == (1, 2)


@needs_hopper
def test_no_nan_passes_for_an_empty_mailbox():
    arguments = wide(lead=(3,))
    dy = torch.ones_like(arguments["x"])
    dy[1].view(torch.int16).fill_(-1)
    dx = run(PLAIN, arguments, cotangent=lambda *_: dy)["dx"]
    assert dx.isnan().all(1).tolist() == dx.isnan().any(1).tolist() == [False, True, False]


@needs_hopper
def test_it_is_repeatable_and_a_graph_replays_on_new_data():
    arguments = wide()
    graph, captured = capture(lambda: run(PLAIN, arguments, cotangent=ones))
    for _ in range(5):
        arguments["x"].normal_()
        graph.replay()
        assert_same(captured, run(PLAIN, arguments, cotangent=ones))


@needs_hopper
def test_streams_that_compete_for_the_sms_all_finish():
    arguments = wide(lead=(600,), width=65536)
    want, streams, found = (
        run(PLAIN, arguments, cotangent=ones),
        [torch.cuda.Stream(priority=-(n % 2)) for n in range(4)],
        [],
    )
    for stream in streams:
        with torch.cuda.stream(stream):
            stream.wait_stream(torch.cuda.default_stream())
            torch.cuda._sleep(10**8)  # until all have their work
            found += [run(PLAIN, arguments, cotangent=ones) for _ in range(2)]
    torch.cuda.synchronize()
    assert_same(found, [want] * 8)


@needs_hopper
def test_a_compiled_graph_takes_them_too():
    arguments = wide()
    module = Wrapped(PLAIN.op, arguments)
    compiled = module.through(torch.compile(module, fullgraph=True))
    run(PLAIN, arguments, compiled)
    with recorded_launches() as launches:
        got = run(PLAIN, arguments, compiled)
    assert count_of("wide_norm_forward", launches) == count_of("wide_norm_backward", launches) == 1
    assert_same(got, run(PLAIN, arguments))
