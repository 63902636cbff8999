"""The plain norms' backward in one read of wide rows. Only a Hopper GPU runs it."""

import pytest
import table
import torch
from compare import Wrapped, assert_accurate, assert_same, ones, run
from cuda_graphs import capture
from hopper_inputs import needs_hopper
from launches import count_of, recorded_launches

pytestmark = [needs_hopper, pytest.mark.usefixtures("ends_if_it_hangs")]
LAYER, RMS = table.entry("layer_norm"), table.entry("rms_norm")
SAMPLES = [
    table.Sample(LAYER),
    table.Sample(LAYER, ("weight", "bias")),
    table.Sample(RMS),
    table.Sample(RMS, ("weight_offset", "round_before_weight")),
]
PLAIN = SAMPLES[0]


def wide(sample=PLAIN, rows=150, width=32768, dtype=torch.bfloat16):
    return sample((rows,), width, dtype=dtype, device="cuda")


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: "-".join((sample.name, *sample.flags)))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [16392, 45056, 65536])
def test_one_launch_gives_the_gradients(sample, width, dtype, poisoned):
    """With fewer rows than teams, and with several for each."""
    for rows in (1, 150):
        arguments = wide(sample, rows, width, dtype)
        with recorded_launches() as launches:
            got = run(sample, arguments)
        assert [launch.name for launch in launches if "backward" in launch.name] == ["wide_norm_backward"]
        assert_accurate(sample, arguments, got)


def test_no_rows_give_zero_gradients(poisoned):
    assert not any(value.any() for value in run(PLAIN, wide(rows=0)).values())


def test_no_nan_passes_for_an_empty_mailbox():
    arguments = wide(rows=3)
    dy = torch.ones_like(arguments["x"])
    dy[1].view(torch.int16).fill_(-1)
    dx = run(PLAIN, arguments, cotangent=lambda *_: dy)["dx"]
    assert dx.isnan().all(1).tolist() == dx.isnan().any(1).tolist() == [False, True, False]


def test_it_is_repeatable_and_a_graph_replays_on_new_data():
    arguments = wide()
    graph, captured = capture(lambda: run(PLAIN, arguments, cotangent=ones))
    for _ in range(5):
        arguments["x"].normal_()
        graph.replay()
        assert_same(captured, run(PLAIN, arguments, cotangent=ones))


def test_streams_that_compete_for_the_sms_all_finish():
    arguments = wide(rows=600, width=65536)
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


def test_a_compiled_backward_takes_it_too():
    arguments = wide()
    module = Wrapped(PLAIN.op, arguments)
    compiled = module.through(torch.compile(module, fullgraph=True))
    run(PLAIN, arguments, compiled)
    with recorded_launches() as launches:
        got = run(PLAIN, arguments, compiled)
    assert count_of("wide_norm_backward", launches) == 1
    assert_same(got, run(PLAIN, arguments))
