"""Group norm and channel norm: their tilings, their memory formats, and the inputs that break such norms."""

import math

import pytest
import torch
from compare import assert_accurate, assert_same, call, compile_backend, cotangent, ones, run
from interpreter import programs_in_reverse
from launches import recorded_launches
from spatial_inputs import CHANNEL, GROUP, both_formats, both_norms, image, in_format

ops = torch.ops.normops
FP16, BF16 = torch.float16, torch.bfloat16


def plain(sample, x, **options):
    return ops.group_norm(x, 1, **options) if sample is GROUP else ops.channel_norm(x, **options)


def sms_of(backend):
    return torch.cuda.get_device_properties(0).multi_processor_count if backend.device == "cuda" else 1


@pytest.mark.crossing(dtype=[FP16])
@both_formats
@pytest.mark.parametrize("dtype", [torch.float32, FP16, BF16], ids=str)
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((5, 12), 3),
        ((3, 1, 9), 1),
        ((2, 6, 7, 7), 6),
        ((2, 96, 8, 8), 32),
        ((1, 320, 2, 9, 8), 32),
        ((1, 130, 600), 1),
        ((1, 256, 40), 2),
        ((2, 3, 5000), 1),
        ((1, 4, 72, 128), 2),
    ],
    ids=str,
)
def test_every_tiling_of_group_norm(shape, groups, dtype, last, kernels, poisoned):
    assert_accurate(GROUP, image(GROUP, shape, last, groups, dtype, kernels.device))


@pytest.mark.crossing(dtype=[FP16], channels=[3, 96, 1100])
@pytest.mark.parametrize("dtype", [torch.float32, FP16, BF16], ids=str)
@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("positions", [49, 88])
@pytest.mark.parametrize("channels", [3, 8, 16, 24, 40, 96, 192, 256, 384, 512, 768, 1100, 5000])
def test_every_tiling_of_channel_norm(channels, positions, center, dtype, kernels, poisoned):
    """A tile also spans the end of one sample and the start of the next."""
    arguments = image(CHANNEL, (2, channels, positions), False, dtype=dtype, device=kernels.device)
    assert_accurate(CHANNEL, arguments | dict(center=center))


@pytest.mark.cuda
@both_norms
@both_formats
@pytest.mark.parametrize(
    "shape", [(1, 128, 256, 264), (70, 320, 16, 16), (3, 96, 5, 61, 53), (70_000, 32, 2)], ids=str
)
def test_images_that_fill_a_gpu(sample, shape, last, poisoned):
    arguments = image(sample, shape, last, 32, BF16, "cuda")
    got = run(sample, arguments)
    assert_accurate(sample, arguments, got)
    assert_same(run(sample, arguments), got)


@pytest.mark.cuda
@pytest.mark.release
@both_norms
@both_formats
def test_a_group_of_billions(sample, last):
    """Every channel repeats two values, so the norm is that of two positions."""
    small = torch.tensor([[[1.0, 5], [2, -3], [7, 0], [4, 4]]], dtype=FP16, device="cuda")
    repeats = 2**28 + 8
    x = small.mT.repeat(1, repeats, 1).mT if last else small.repeat(1, 1, repeats)
    y = plain(sample, x.requires_grad_())
    want = plain(sample, small.requires_grad_())
    (dx,), (want_dx,) = [
        torch.autograd.grad(out, leaf, leaf.detach().square()) for out, leaf in ((y, x), (want, small))
    ]
    for end in (slice(2), slice(-2, None)):
        torch.testing.assert_close((y[..., end], dx[..., end]), (want, want_dx), rtol=2e-3, atol=2e-3)


@both_norms
@both_formats
@pytest.mark.parametrize("shape", [(2, 8, 6), (2, 8, 3, 4), (2, 8, 2, 3, 4)], ids=str)
def test_the_format_is_kept(sample, shape, last, backend):
    arguments = image(sample, shape, last, 2, device=backend.device)
    got = run(sample, arguments)
    assert got["result 0"].stride() == got["dx"].stride() == arguments["x"].stride()


@both_norms
@both_formats
def test_nothing_is_copied(sample, last, kernels):
    arguments = image(sample, (2, 8, 3, 4), last, 2, device=kernels.device)
    dy = in_format(cotangent(arguments["x"]), last)
    if sample is GROUP:
        arguments["scale"], arguments["shift"] = torch.randn(2, 16, device=kernels.device).chunk(2, 1)
    with recorded_launches() as launches:
        got = run(sample, arguments, cotangent=lambda *_: dy)
    assert_accurate(sample, arguments, got)
    tensors = arguments | dict(dy=dy, y=got["result 0"], dx=got["dx"])
    for name in {"x", "dy", "y", "dx", "scale", "shift"} & tensors.keys():
        pointers = [launch.arguments.get(f"{name}_ptr") for launch in launches]
        assert {p.data_ptr() for p in pointers if p is not None} == {tensors[name].data_ptr()}, name


@both_norms
@both_formats
def test_a_gradient_may_have_the_other_format(sample, last, backend):
    arguments = image(sample, (2, 8, 3, 4), last, 2, device=backend.device)
    found = [
        run(sample, arguments, cotangent=lambda y, _, f=f: in_format(cotangent(y), f)) for f in (True, False)
    ]
    torch.testing.assert_close(*found)


@both_norms
@both_formats
def test_the_result_can_be_written_in_place(sample, last, backend):
    arguments = image(sample, (2, 8, 3, 4), last, 2, device=backend.device)
    want = run(sample, arguments, lambda **given: sample.op(**given) * 2)
    torch.testing.assert_close(run(sample, arguments, lambda **given: sample.op(**given).mul_(2)), want)


@both_norms
@both_formats
@pytest.mark.parametrize("repeats", [1, 3, 5001])
def test_a_large_mean_does_not_cancel_the_variance(sample, repeats, last, backend):
    x = torch.tensor([40000.0, 40001, 40002, 40003], device=backend.device)[None, :, None].repeat(
        1, 1, repeats
    )
    want = torch.tensor([-1.3416, -0.4472, 0.4472, 1.3416])[None, :, None].repeat(1, 1, repeats)
    torch.testing.assert_close(plain(sample, in_format(x, last)).cpu(), want, rtol=0, atol=1e-4)


@both_formats
@pytest.mark.parametrize("kind", ["an outlier first", "a drifting mean"])
def test_a_group_whose_start_is_unlike_the_rest(kind, last, backend):
    x = torch.randn(1, 2, 60_000, device=backend.device)
    if kind == "an outlier first":
        x[..., 0] = 1e5
    else:
        x += torch.arange(60_000.0, device=backend.device) + 1e6
    want = torch.nn.functional.group_norm(x.double(), 1).float()
    torch.testing.assert_close(ops.group_norm(in_format(x, last), 1), want, rtol=2e-6, atol=1e-5)


@both_formats
@pytest.mark.parametrize(
    ("unlike", "positions"),
    [(1, 2050), (4, 2050), (64, 2050), (700, 2050), pytest.param(1, 12_000, marks=pytest.mark.release)],
)
def test_a_flat_image_whose_start_is_unlike_the_rest(unlike, positions, last, backend):
    """With a sample for each SM, a program sums over a hundred tiles, which may have only 16 positions."""
    x = (torch.randn(1, 256, 1) / 100).repeat(1, 1, positions)
    x[..., :unlike] += 3 * torch.randn(256, 1)
    want = torch.nn.functional.group_norm(x.double(), 32).float().to(backend.device)
    x = x.to(backend.device).expand(sms_of(backend), -1, -1)
    got = ops.group_norm(in_format(x, last), 32)
    for extreme in got.aminmax(dim=0, keepdim=True):  # comparing every sample would take 20 GB
        torch.testing.assert_close(extreme, want, rtol=2e-6, atol=1e-6)


@both_norms
@both_formats
@pytest.mark.parametrize(("value", "eps"), [(1234567.1, 1e-5), (0.1, 1e-12)])
def test_a_means_rounding_error_is_not_normalized(sample, value, eps, last, backend):
    x, weight = torch.full((1, 6, 1000), value, device=backend.device), torch.ones(6, device=backend.device)
    y = plain(sample, in_format(x, last), weight=weight.requires_grad_(), eps=eps)
    y.backward(cotangent(y))
    assert_same((y.detach(), weight.grad), (torch.zeros_like(y), torch.zeros_like(weight)))


@both_norms
def test_a_lone_value_passes_no_gradient(sample, backend):
    x = torch.randn(50, 1, 1, device=backend.device, requires_grad=True)
    y = plain(sample, x, weight=torch.randn(1, device=backend.device))
    y.backward(cotangent(y))
    assert_same(x.grad, torch.zeros_like(x))


@both_norms
@both_formats
def test_squares_do_not_overflow_float16(sample, last, backend):
    x = torch.tensor([300.0, -300], dtype=FP16, device=backend.device)[None, :, None].repeat(1, 4, 70)
    assert_same(plain(sample, in_format(x, last)), x / 300)


@both_formats
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_value_reaches_its_group_and_no_other(value, last, backend):
    x = torch.randn(2, 6, 70, device=backend.device)
    x[1, 3, 69] = value
    want = torch.zeros_like(x, dtype=torch.bool)
    want[1, 2:4] = True
    assert_same(ops.group_norm(in_format(x, last), 3).isnan(), want)


@both_norms
@both_formats
@pytest.mark.parametrize("shape", [(1, 4, 1), (3, 4, 131), (131, 4, 3), (2, 4, 9001)], ids=str)
def test_partial_sums_lose_no_position(sample, shape, last, backend, poisoned):
    bias = torch.zeros(4, device=backend.device, requires_grad=True)
    plain(sample, in_format(torch.randn(shape, device=backend.device), last), bias=bias).sum().backward()
    assert_same(bias.grad, torch.full_like(bias, shape[0] * shape[2]))


@both_norms
@both_formats
def test_gradients_do_not_depend_on_the_programs_order(sample, last, kernels):
    arguments = image(sample, (2, 4, 3000), last, 2, device=kernels.device)
    first = run(sample, arguments)
    with programs_in_reverse():
        assert_same(run(sample, arguments), first)


@both_norms
@both_formats
@pytest.mark.parametrize("shape", [(0, 6, 5), (2, 6, 0, 3)], ids=str)
def test_no_samples_or_no_positions(sample, shape, last, backend, poisoned):
    got = run(sample, image(sample, shape, last, 2, device=backend.device), cotangent=ones)
    assert got["result 0"].shape == got["dx"].shape == shape
    assert not any(value.any() for value in got.values())


@both_formats
def test_one_sample_fills_the_gpu(last, kernels):
    x = in_format(torch.empty(1, 32, 2**17, dtype=FP16, device=kernels.device), last)
    with recorded_launches(start=False) as launches:
        ops.group_norm(x, 1)
    assert all(math.prod(launch.grid) >= sms_of(kernels) for launch in (launches[0], launches[2]))


@both_norms
@both_formats
def test_one_graph_serves_every_resolution(sample, last, device):
    compiled = torch.compile(sample.op, fullgraph=True, dynamic=True, backend=compile_backend(device))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in ((2, 8, 5, 7), (3, 8, 64, 40), (5, 8, 16, 16)):
            arguments = image(sample, shape, last, 4, device=device)
            options = dict(cotangent=lambda y, _: in_format(cotangent(y), last))
            got = run(sample, arguments, compiled, **options)
            assert_same(got, run(sample, arguments, **options))
            assert got["result 0"].stride() == arguments["x"].stride()


@both_norms
@both_formats
def test_one_graph_of_kernels_serves_every_batch_size(sample, last, traced_kernels):
    """From a batch whose images are cut into parts, to one where each has a single part."""
    device = traced_kernels.device
    compiled = torch.compile(sample.op, fullgraph=True, backend=compile_backend(device))
    options = dict(cotangent=lambda y, _: in_format(cotangent(y), last))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for samples in (2, 3, 5 * sms_of(traced_kernels)):
            arguments = image(sample, (samples, 2, 1100), last, device=device)

            def on_any_batch(**given):
                for name in {"x", "scale", "shift"} & given.keys():
                    torch._dynamo.mark_dynamic(given[name], 0)
                return compiled(**given)

            assert_accurate(sample, arguments, run(sample, arguments, on_any_batch, **options))


@pytest.mark.parametrize(
    ("sample", "change", "message"),
    [
        (GROUP, dict(num_groups=5), "num_groups must divide the 6 channels of x, got 5"),
        (GROUP, dict(num_groups=0), "num_groups must be at least 1, got 0"),
        (GROUP, dict(scale=(6,)), r"scale must have shape \[2, 6\], got \[6\]"),
        (GROUP, dict(shift=(3, 6)), r"shift must have shape \[2, 6\], got \[3, 6\]"),
        (GROUP, dict(x=(2, 0, 4)), "x must have from 1 to 1048576 channels, got 0"),
        (GROUP, dict(x=(2, 12, 4)), r"weight must have shape \[12\], got \[6\]"),
        (CHANNEL, dict(x=(2, 12, 4)), r"weight must have shape \[12\], got \[6\]"),
        (CHANNEL, dict(x=(6,)), r"x must have shape \[N, C, ...\], got \[6\]"),
        (CHANNEL, dict(weight=(6, 1, 1)), r"weight must have shape \[6\], got \[6, 1, 1\]"),
    ],
)
def test_bad_sizes_are_refused_after_a_good_call(sample, change, message, backend):
    arguments = image(sample, (2, 6, 4), False, 2, device=backend.device)
    call(sample.op, arguments)
    change = {
        k: torch.ones(v, device=backend.device) if isinstance(v, tuple) else v for k, v in change.items()
    }
    with pytest.raises(RuntimeError, match=message):
        call(sample.op, arguments | change)
