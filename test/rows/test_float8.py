"""The float8 norms: their bytes, their scales' layout, and the matmul that takes both."""

import oracle
import pytest
import table
import torch
from compare import Wrapped, assert_accurate, assert_same, compile_backend, run
from exports import decomposed
from jagged import from_jagged
from launches import recorded_launches
from table import FLOAT8_OPS, each, each_rich
from torch.autograd import forward_ad

ops = torch.ops.normops
LAYER, RMS = table.samples(FLOAT8_OPS, ("base",))
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
POWERS = pytest.mark.parametrize("power_of_two", [False, True])
FLOAT8_VALUES = torch.arange(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn).float()


def bytes_of(q):
    """NaN has two, and either is right."""
    found = q.view(torch.uint8).cpu()
    return found.masked_fill(found == 0xFF, 0x7F)


def assert_quantizes(y, device, **options):
    """A row of ones is its own norm, so the weight becomes y. The formula runs on the CPU."""
    weight = y.flatten().to(device)
    q, scale, _ = ops.rms_norm_fp8(torch.ones_like(weight), None, weight, None, 0.0, **options)
    want_q, want_scale = oracle.quantize(y.flatten(), **options)
    torch.testing.assert_close(scale.cpu(), want_scale, rtol=0, atol=0, equal_nan=True)
    assert_same(bytes_of(q), bytes_of(want_q))
    return q.float().cpu().view(y.shape), scale.cpu()


def in_groups_with(largest, values, groups, size):
    """Those values and then zeros, in groups that each start with `largest`."""
    values = torch.nn.functional.pad(values, (0, groups * (size - 1) - len(values))).view(groups, size - 1)
    return torch.nn.functional.pad(values, (1, 0), value=largest)


@pytest.mark.parametrize("unit", [1.0, 2.0**-9, 3.0, 7.0, 0.1, 1e30])
def test_every_value_every_tie_and_their_neighbours(unit, backend):
    """With a scale of `unit`. Zeros keep their signs, and a tie goes to the even byte."""
    marks = torch.cat([FLOAT8_VALUES, (FLOAT8_VALUES[1:] + FLOAT8_VALUES[:-1]) / 2]) * unit
    largest = marks.max()
    values = torch.cat([marks, marks.nextafter(largest), marks.nextafter(0 * largest)])
    y = in_groups_with(largest.item(), torch.cat([values, -values]), groups=16, size=128)
    q, _ = assert_quantizes(y, backend.device, group_size=128)
    assert_same(q.abs().unique(), FLOAT8_VALUES)


@DTYPES
@POWERS
@pytest.mark.parametrize("group_size", [-1, 1, 2, 32, 128, 4096], ids=str)
def test_the_bytes_are_the_formulas(dtype, power_of_two, group_size, backend):
    """16-bit values often lie on a tie. Some groups are too small for a scale of their own."""
    for _ in range(200 if backend.device == "cuda" else 2):
        y = torch.randn(32, 128) * 2.0 ** torch.randint(-16, 8, (32, 1))
        assert_quantizes(y.to(dtype), backend.device, group_size=group_size, power_of_two=power_of_two)


@pytest.mark.parametrize(
    ("largest", "want"),
    [(448.0, 1.0), (448.00004, 2.0), (447.9, 1.0), (224.0, 0.5), (0.0, 2.0**-17), (3e38, 2.0**120)],
)
def test_a_scale_is_rounded_up_to_a_power_of_two(largest, want, backend):
    _, scale = assert_quantizes(torch.tensor([0, -largest]), backend.device, power_of_two=True)
    assert scale.item() == want


@DTYPES
@POWERS
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_value_shows_in_its_byte_and_its_groups_scale(bad, dtype, power_of_two, backend):
    y = torch.randn(4, 16).to(dtype)
    y[2, 5] = bad
    q, scale = assert_quantizes(y, backend.device, group_size=16, power_of_two=power_of_two)
    assert q[2, 5].isnan()
    assert scale.isfinite().tolist() == [[True, True, False, True]]


@each_rich(FLOAT8_OPS)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["x", "residual"])
def test_a_bad_input_shows_in_its_own_row(sample, name, bad, backend):
    arguments = sample((3,), dtype=torch.float16, device=backend.device)
    arguments[name][1, 7] = bad
    for result in run(sample, arguments).values():
        assert result.isfinite().all(1).tolist() == [True, False, True]


def test_an_overflow_of_float16_shows(backend):
    x = torch.eye(64, dtype=torch.float16, device=backend.device)[:1]
    q, scale, _ = ops.rms_norm_fp8(x, None, torch.full_like(x[0], 1e4))
    assert q.float()[0, 0].isnan() and scale.item() == torch.inf


@each(FLOAT8_OPS, ("base",))
def test_a_row_of_zeros_has_the_least_scale(sample, backend):
    q, scale, total = sample.op(torch.zeros(2, 24, device=backend.device))
    assert not bytes_of(q).any() and total is None
    assert_same(scale, torch.full_like(scale, 1 / (448 * 512)))


@pytest.mark.parametrize("repeats", [1, 3, 8193], ids=["four", "twelve", "wide"])
def test_a_large_mean_does_not_cancel_the_variance(repeats, backend):
    x = torch.tensor([[40000.0, 40001, 40002, 40003]], device=backend.device).repeat(1, repeats)
    q, scale, _ = ops.layer_norm_fp8(x)
    assert q.float().tolist() == [[-448, -144, 144, 448] * repeats]
    assert scale.item() == pytest.approx(1.3416 / 448, rel=1e-4)


def test_squares_do_not_overflow_float16(backend):
    q, scale, _ = ops.rms_norm_fp8(torch.full((2, 64), 300.0, dtype=torch.float16, device=backend.device))
    assert_same(q.float() * scale, torch.ones(2, 64, device=backend.device))


@pytest.mark.crossing(ops=["rms_norm_fp8"])
@each_rich(FLOAT8_OPS)
@pytest.mark.parametrize(
    ("width", "group_size", "passes"),
    [
        (100, -1, 1),
        (100, 4, 1),
        (100, 25, 2),
        (3072, 96, 2),
        (7168, -1, 1),
        (7168, 128, 1),
        (7168, 3584, 2),
        (49280, 128, 1),
        (65536, 65536, 2),
        (70001, -1, 2),
    ],
    ids=str,
)
def test_any_group_size(sample, width, group_size, passes, kernels, poisoned):
    """The inputs are views, which are read in place."""
    arguments = sample((3,), width, dtype=torch.float16, device=kernels.device) | dict(group_size=group_size)
    views = {name: arguments[name].repeat(1, 2)[:, width:] for name in ("x", "residual")}
    with recorded_launches() as launches:
        assert_accurate(sample, arguments | views)
    assert len(launches) == passes
    for name, view in views.items():
        assert launches[0].arguments[f"{name}_ptr"].data_ptr() == view.data_ptr()


def assert_laid_out_for_the_matmul(results, arguments):
    (q, scale, total), x, group_size = results, arguments["x"], arguments.get("group_size", -1)
    rows = x.shape[:-1].numel()
    assert (q.dtype, q.shape, q.is_contiguous()) == (torch.float8_e4m3fn, x.shape, True)
    assert (scale.dtype, total.dtype) == (torch.float32, arguments["residual"].dtype)
    assert scale.shape == (rows, 1 if group_size == -1 else x.shape[-1] // group_size)
    assert rows < 2 or scale.stride() == (1, 1 if group_size == -1 else rows)


@pytest.mark.parametrize("lead", [(), (1,), (5,), (3, 5), (3, 0)], ids=str)
@pytest.mark.parametrize("group_size", [-1, 6, 8, 24])
def test_the_results_layout(lead, group_size, backend, poisoned):
    arguments = RMS(lead, dtype=torch.float16, device=backend.device) | dict(group_size=group_size)
    arguments["residual"] = arguments["x"].float().flip(-1)
    assert_laid_out_for_the_matmul(RMS.op(**arguments), arguments)
    assert_accurate(RMS, arguments)


@each_rich(FLOAT8_OPS)
@pytest.mark.parametrize("form", ["compiled", "decomposed"])
def test_a_graph_keeps_the_layout_and_the_bytes(sample, form, device):
    module = Wrapped(sample.op, arguments := sample(dtype=torch.bfloat16, device=device))
    inputs = module.inputs(arguments)
    if form == "compiled":
        function = torch.compile(module, fullgraph=True, dynamic=True, backend=compile_backend(device))
    else:
        function = decomposed(module, inputs)
    assert_laid_out_for_the_matmul(function(*inputs), arguments)
    assert_same(run(sample, arguments, module.through(function)), run(sample, arguments))


@pytest.mark.parametrize("used", range(3), ids=["q", "scale", "residual_out"])
def test_no_result_has_a_backward(used, backend):
    def loss(x):
        return ops.rms_norm_fp8(x, torch.ones_like(x))[used].float().sum()

    x = torch.randn(2, 8, device=backend.device, requires_grad=True)
    for differentiate in (
        loss(x).backward,
        lambda: torch.func.grad(loss)(x),
        lambda: torch.vmap(loss)(x).sum().backward(),
        lambda: torch.func.grad(lambda x: torch.vmap(loss)(x).sum())(x),
    ):
        with pytest.raises(RuntimeError, match="serve inference and have no backward"):
            differentiate()


def with_dual_tensors(function, primals, tangents):
    with forward_ad.dual_level():
        return function(*map(forward_ad.make_dual, primals, tangents))


@pytest.mark.parametrize("push_forward", [torch.func.jvp, with_dual_tensors])
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("name", ["x", "residual", "weight"])
def test_no_input_may_have_a_tangent(name, batched, push_forward, backend):
    """It would be rounded to float8, and saturate."""
    x = torch.randn(2, 8, device=backend.device)
    inputs = dict(x=x, residual=x + 1, weight=x[0])

    def scales(value):
        return ops.rms_norm_fp8(**inputs | {name: value})[1]

    primal = inputs[name][None].clone() if batched else inputs[name].clone()
    with pytest.raises(RuntimeError, match="have no forward-mode derivative"):
        push_forward(torch.vmap(scales) if batched else scales, (primal,), (torch.ones_like(primal),))


@pytest.mark.parametrize("batched", [False, True])
def test_tangents_elsewhere_do_no_harm(batched, backend):
    x, ones = torch.randn(3, 2, 8, device=backend.device), torch.ones(2, 1, device=backend.device)

    def scales(x):
        return ops.rms_norm_fp8(x)[1]

    def scaled(factor):
        return factor * (torch.vmap(scales)(x)[0] if batched else scales(x[0]))

    torch.testing.assert_close(torch.func.jvp(scaled, (ones,), (ones,))[1], scales(x[0]))


@each_rich(FLOAT8_OPS)
def test_what_lies_in_a_jagged_tensors_holes_reaches_nothing(sample, device):
    arguments, present = sample((6,), device=device), [1, 2, 4]
    want = run(sample, arguments)
    offsets, lengths = torch.tensor([1, 4, 6], device=device), torch.tensor([2, 1], device=device)
    for name in ("x", "residual"):
        arguments[name][[0, 3, 5]] = torch.nan
        arguments[name] = from_jagged(arguments[name], offsets, lengths)
    q, scale, total = sample.op(**arguments)
    for got, dense in zip((q.values().float(), scale, total.values()), want.values(), strict=True):
        assert got.isfinite().all()
        assert_same(got[present], dense[present])


@pytest.mark.cuda
@pytest.mark.parametrize("group_size", [-1, 128, 96])
def test_more_than_2_to_the_31_elements(group_size):
    x = torch.randn(2**21 + 3, 1152, dtype=torch.bfloat16, device="cuda")
    (q, scale, _), (want_q, want_scale, _) = [ops.rms_norm_fp8(z, group_size=group_size) for z in (x, x[-3:])]
    assert_same((bytes_of(q[-3:]), scale[-3:]), (bytes_of(want_q), want_scale))


@pytest.mark.cuda
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("group_size", "block"), [(-1, 1), (128, 1), (128, 128)], ids=["rows", "groups", "groups and blocks"]
)
def test_scaled_mm_takes_the_results_as_they_are(group_size, block, compiled):
    """`block` of the weight's rows share their scales. cuBLAS needs a multiple of 4 rows and of 4 groups."""
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    rows, width, outputs = 260, 1024, 384
    x, residual = torch.randn(2, rows, width, dtype=torch.bfloat16, device="cuda")
    norm_weight = torch.logspace(-1, 1, width, device="cuda")  # so that the groups' scales differ
    weight = torch.randn(outputs, width, device="cuda").to(torch.float8_e4m3fn)
    groups = 1 if group_size == -1 else width // group_size
    weight_scale = torch.rand(groups, outputs // block, device="cuda") + 0.5
    if block > 1:  # then the scales of one block of rows lie together
        weight_scale = weight_scale.t().contiguous().t()

    def project(x, residual):
        q, scale, _ = ops.rms_norm_fp8(x, residual, norm_weight, group_size=group_size)
        return q, scale, torch._scaled_mm(q, weight.t(), scale, weight_scale, out_dtype=torch.bfloat16)

    q, scale, got = (torch.compile(project, fullgraph=True) if compiled else project)(x, residual)
    y = q.double() * scale.repeat_interleave(width // groups, 1)
    factors = weight_scale.repeat_interleave(width // groups, 0).repeat_interleave(block, 1)
    want = y @ (weight.double().t() * factors)
    assert (got - want).norm() <= torch.finfo(torch.bfloat16).eps * want.norm()
