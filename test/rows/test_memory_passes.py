"""A row op is one kernel each way, and reads views in place."""

import pytest
import table
import torch
from compare import assert_accurate, assert_same, cotangent, is_float, run
from launches import recorded_launches
from layouts import packed
from table import TRAINED_NORMS, each

RMS, ROPE = table.Sample(table.entry("rms_norm")), table.Sample(table.entry("rms_norm_rope"))


def assert_read_in_place(launch, **views):
    for name, view in views.items():
        assert launch.arguments[f"{name}_ptr"].data_ptr() == view.data_ptr(), name


@each(TRAINED_NORMS, ("base",))
def test_one_pass_each_way(sample, kernels):
    arguments = sample(device=kernels.device)
    views = {
        name: torch.cat([v, v], -1)[..., :24] for name, v in arguments.items() if is_float(v) and v.dim() > 1
    }
    with recorded_launches() as launches:
        run(sample, arguments | views)
    launches = [launch for launch in launches if launch.name != "invert_subsets"]  # which reads only indices
    forward, backward, sums, *more_sums = [launch.name for launch in launches]
    assert forward.endswith("_forward") and backward.endswith("_backward")
    assert all(name.startswith("add_up") for name in (sums, *more_sums))
    assert_read_in_place(launches[0], **views)


def packed_by_head(heads):
    """With each head's key and value after its query, too."""
    return packed(torch.nn.functional.pad(heads, (0, 16), value=torch.nan))[..., :-16]


def heads_first(heads):
    """As attention takes them, and gives their gradients."""
    return heads.transpose(-2, -3).contiguous().transpose(-2, -3)


def last_tokens(heads):
    return torch.nn.functional.pad(heads, (0, 0, 0, 0, 3, 0), value=torch.nan)[..., 3:, :, :]


@pytest.mark.parametrize("layout", [packed, packed_by_head])
@pytest.mark.parametrize(("lead", "width"), [((7, 3), 16), ((2, 5, 3), 48), ((2, 2), 45000)], ids=str)
def test_a_norm_reads_heads_of_a_packed_projection(layout, lead, width, kernels):
    arguments = RMS(lead, width, device=kernels.device)
    x = layout(arguments["x"])
    with recorded_launches() as launches:
        got = run(RMS, arguments | dict(x=x))
    assert_accurate(RMS, arguments, got)
    for launch in launches[:-1]:
        assert_read_in_place(launch, x=x)


@pytest.mark.parametrize("layout", [packed, packed_by_head, heads_first, last_tokens])
@pytest.mark.parametrize("flags", [(), ("across_heads", "interleaved")], ids=str)
@pytest.mark.parametrize("lead", [(7,), (3, 5), (3, 1)], ids=str)
def test_rope_reads_any_token_and_head_strides(layout, flags, lead, kernels):
    sample = table.Sample(ROPE.entry, flags)
    arguments = sample(lead, 32, device=kernels.device)
    x, dy = layout(arguments["x"]), layout(cotangent(arguments["x"]))
    with recorded_launches() as launches:
        got = run(sample, arguments | dict(x=x), cotangent=lambda *_: dy)
    assert_same(got, run(sample, arguments))
    assert got["result 0"].is_contiguous()
    assert_read_in_place(launches[0], x=x, cos=arguments["cos"])
    assert_read_in_place(launches[1], x=x, dy=dy, sin=arguments["sin"])


@pytest.mark.parametrize("shape", [(2, 1, 1), (2, 3, 1), (2, 3, 5)], ids=str)
def test_modulators_are_read_as_chunks_of_one_projection(shape, kernels):
    sample = table.Sample(table.entry("add_modulated_layer_norm"))
    projection = table.Data(device=kernels.device).randn(*shape, 6 * 24)
    chunks = dict(zip(("gate", "shift", "scale"), projection.chunk(6, -1)[2:], strict=False))
    arguments = sample((2, 3, 5), device=kernels.device) | chunks
    with recorded_launches() as launches:
        got = run(sample, arguments)
    assert_accurate(sample, arguments, got)
    assert_read_in_place(launches[0], **chunks)
    assert_read_in_place(launches[1], gate=chunks["gate"], scale=chunks["scale"])


@pytest.mark.parametrize(
    "sample", [RMS, ROPE, table.Sample(ROPE.entry, ("across_heads",))], ids=["rms", "rope", "across"]
)
@pytest.mark.parametrize("far", range(3), ids=["samples", "tokens", "heads"])
def test_any_of_the_strides_may_pass_32_bits(sample, far, kernels):
    """No integer that a kernel gets is far below 0, where Inductor would give it 32 bits."""
    arguments = sample((2, 2, 2) if sample is RMS else (2, 2), 16, dtype=torch.float16, device=kernels.device)
    buffer, strides = arguments["x"].new_empty(2**31 + 256), [64, 32, 16, 1]
    strides[far] = 2**31
    x = buffer.as_strided((2, 2, 2, 16), strides).copy_(arguments["x"])
    with recorded_launches() as launches:
        got = run(sample, arguments | dict(x=x))
    assert_same(got, run(sample, arguments))
    assert min(v for launch in launches for v in launch.arguments.values() if type(v) is int) >= -16
