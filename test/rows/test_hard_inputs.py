"""Kinds of input that are known to break fused norms, for every op that each can touch."""

import pytest
import table
import torch
from compare import (
    assert_accurate,
    assert_same,
    call,
    cotangent,
    differentiable_names,
    is_float,
    map_floats,
    run,
    trained,
)
from launches import recorded_launches
from layouts import every_other, far_apart, from_a_wider_tensor, misaligned, transposed
from table import DIFFERENTIABLE, ROW_OPS, TRAINED_NORMS, each, each_rich, forms

from torchnorm_ops import backends
from torchnorm_ops.kernels.runtime.device import device_of

ops = torch.ops.normops


def as_plain_norm(name, x, heads=1, eps=1e-5, weight=None):
    """The op's normalized result with everything else turned off. Returns it and the bias."""
    bias = x.new_zeros(heads if "group" in name else x.shape[-1]).requires_grad_()
    op, every_row = getattr(ops, name), torch.arange(1, len(x) + 1, device=x.device)
    if "mul" in name:
        group = {"num_heads": heads} if "group" in name else {}
        return op(x, torch.ones_like(x), weight, bias, eps, 0.0, False, **group), bias
    if "add_modulated" in name:
        return op(x, torch.zeros_like(x), None, None, bias, weight, None, eps)[0], bias
    if "modulated" in name:
        return op(x, None, bias, weight, None, eps), bias
    if "gated" in name:
        return op(x, torch.full_like(x, 99), weight, eps, activation="sigmoid") + bias, bias
    if "rope" in name:
        return op(x[:, None], weight, x.new_ones(2), x.new_zeros(2), eps)[:, 0] + bias, bias
    if "sandwich" in name:
        return op(x, torch.zeros_like(x), None, weight, eps)[0] + bias, bias
    if "parallel" in name:
        return op(x, None, None, weight, bias, None, None, 0.0, eps)[0], bias
    if "subset" in name:
        return op(x, None, weight, bias, 0.0, eps, None, every_row, every_row, 1.0, len(x))[0], bias
    if "add" in name:
        return op(x, None, weight, bias, 0.0, eps)[0], bias
    return (op(x, weight, eps) + bias if name == "rms_norm" else op(x, weight, bias, eps)), bias


NORMS = [entry.name for entry in TRAINED_NORMS if entry.name != "swish_layer_norm"]
CENTERED = [name for name in NORMS if "rms" not in name]


WITH_A_BIAS = [entry.name for entry in forms(ROW_OPS) if entry.name in NORMS and entry.takes("bias")]


def bias_gradient_of_a_sum(name, rows, device):
    """Each element should count the rows. A group norm's one element counts their columns too."""
    y, bias = as_plain_norm(name, torch.randn(rows, 40, device=device))
    y.backward(torch.ones_like(y))
    return bias.grad, torch.full_like(bias, y.numel() // len(bias))


@pytest.mark.crossing(rows=[1, 131])
@pytest.mark.parametrize("name", WITH_A_BIAS)
@pytest.mark.parametrize("rows", [1, 131, 1025])
def test_partial_sums_lose_no_row(name, rows, backend, poisoned):
    assert_same(*bias_gradient_of_a_sum(name, rows, backend.device))


@pytest.mark.crossing(extra_rows=[1])
@pytest.mark.parametrize("name", WITH_A_BIAS)
@pytest.mark.parametrize("extra_rows", [-1, 1])
def test_nor_when_every_program_has_about_one_tile(name, extra_rows, kernels, poisoned):
    """That many rows depends on the GPU, so it is read from a launch that has as many programs as any."""
    plenty = 8192 * device_of(torch.empty(0, device=kernels.device)).sms
    with recorded_launches(start=False) as launches:
        bias_gradient_of_a_sum(name, plenty, kernels.device)
    (backward,) = [launch for launch in launches if launch.name.endswith("_backward")]
    one_tile_each = backward.grid[0] * backward.arguments["ROWS"]
    assert one_tile_each < plenty
    assert_same(*bias_gradient_of_a_sum(name, one_tile_each + extra_rows, kernels.device))


@pytest.mark.parametrize("name", CENTERED)
def test_padding_columns_stay_out_of_the_variance(name, backend):
    y, _ = as_plain_norm(name, torch.tensor([[1.0, 2.0, 3.0]], device=backend.device))
    torch.testing.assert_close(y.cpu(), torch.tensor([[-1.2247, 0, 1.2247]]), rtol=0, atol=1e-4)


def test_padding_columns_stay_out_of_each_head(backend):
    x = torch.arange(15.0, device=backend.device)[None] + 1000
    y, _ = as_plain_norm("group_norm_mul_dropout", x, heads=3)
    torch.testing.assert_close(y.cpu()[0], (torch.arange(15) % 5 - 2) / 2**0.5, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", CENTERED)
@pytest.mark.parametrize("repeats", [1, 3, 8193], ids=["four", "twelve", "wide"])
def test_a_large_mean_does_not_cancel_the_variance(name, repeats, backend):
    x = torch.tensor([[40000.0, 40001, 40002, 40003]], device=backend.device).repeat(1, repeats)
    want = torch.tensor([[-1.3416, -0.4472, 0.4472, 1.3416]]).repeat(1, repeats)
    torch.testing.assert_close(as_plain_norm(name, x)[0].cpu(), want, rtol=0, atol=1e-4)


@pytest.mark.crossing(width=[100])
@pytest.mark.parametrize("name", CENTERED)
@pytest.mark.parametrize(("value", "eps"), [(1234567.1, 1e-5), (0.1, 1e-12)])
@pytest.mark.parametrize("width", [100, 33000])
def test_a_means_rounding_error_is_not_normalized(name, value, eps, width, backend):
    weight = torch.ones(1 if "group" in name else width, device=backend.device, requires_grad=True)
    y, _ = as_plain_norm(name, torch.full((1, width), value, device=backend.device), eps=eps, weight=weight)
    y.backward(cotangent(y))
    assert_same((y.detach(), weight.grad), (torch.zeros_like(y), torch.zeros_like(weight)))


@each([entry for entry in ROW_OPS if "prenorm" in entry.flags and "rms" not in entry.name], ("base",))
def test_rounding_the_saved_sum_does_not_move_it_off_its_mean(sample, backend):
    """The sum is 100.03 in every column. Saved in float16, it is 100."""
    arguments = sample(dtype=torch.float16, device=backend.device) | dict(dropout_p=0.0)
    for name, value in dict(x0=0.03, x1=0, residual=100).items():
        if arguments.get(name) is not None:
            arguments[name].fill_(value)

    def gradients(prenorm):
        found = run(sample, arguments | dict(prenorm=prenorm), lambda **given: call(sample.op, given)[0])
        return {name: value for name, value in found.items() if name.startswith("d")}

    got = gradients(prenorm=True)
    torch.testing.assert_close(got, gradients(prenorm=False))
    assert not got.get("dweight", got.get("dweight0")).any()


@pytest.mark.parametrize("name", CENTERED)
def test_a_row_of_one_column_passes_no_gradient(name, backend):
    x = torch.randn(50, 1, device=backend.device, requires_grad=True)
    y, _ = as_plain_norm(name, x, weight=torch.randn(1, device=backend.device))
    y.backward(cotangent(y))
    assert_same(x.grad, torch.zeros_like(x))


@pytest.mark.parametrize("name", [name for name in NORMS if "rms" in name])
def test_squares_do_not_overflow_float16(name, backend):
    x = torch.full((2, 64), 300.0, dtype=torch.float16, device=backend.device)
    assert_same(as_plain_norm(name, x)[0], torch.ones_like(x))


@each_rich(forms(ROW_OPS))
def test_a_constant_row_far_from_zero_stays_finite(sample, backend):
    arguments = sample((2,), 21, dtype=torch.float16, device=backend.device)
    arguments[next(iter(arguments))].fill_(512)
    assert all(value.isfinite().all() for value in run(sample, arguments).values() if is_float(value))


@each_rich([table.entry(n) for n in ("layer_norm_mul_dropout", "group_norm_mul_dropout")])
def test_saturated_activations(sample, backend):
    arguments = sample(device=backend.device)
    arguments["u"][0, 0, :6] = torch.tensor([-1e4, -100, -88, 20, 100, 1e4])
    assert_accurate(sample, arguments)


@pytest.mark.crossing(ops=["rms_norm"])
@each(forms(TRAINED_NORMS), ("base",))
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sums_over_many_rows_are_float32(sample, dtype, backend):
    """The interpreter has few programs, so fewer rows give each the dozens of tiles that show 16 bits."""
    rows = 4096 if backend.name == "interpreter" else 32768
    arguments = sample((rows,), 96 if "num_heads" in sample() else 128, dtype=dtype, device=backend.device)
    got, want = run(sample, arguments), run(sample, map_floats(torch.Tensor.double, arguments))
    sums = [name for name in got if name.startswith(("dweight", "dbias", "dscale", "dshift"))]
    assert sums
    for name in sums:
        assert (got[name] - want[name]).abs().max() <= torch.finfo(dtype).eps * want[name].abs().max(), name


@pytest.mark.crossing(width=[16385])
@each_rich(forms(ROW_OPS))
@pytest.mark.parametrize(("width", "dtype"), [(16385, torch.float32), (65537, torch.float16)], ids=str)
def test_wide_rows(sample, width, dtype, backend, poisoned):
    assert_accurate(sample, sample((2,), width, dtype=dtype, device=backend.device))


@pytest.mark.crossing(width=[12289])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("width", [12289, 16384])
def test_rows_that_a_pair_of_programs_share(width, dtype, kernels, poisoned, monkeypatch):
    monkeypatch.setattr(backends, "DISABLED", {"hopper_wide_norm"})
    sample, rows = table.Sample(table.entry("layer_norm")), 301 if kernels.device == "cuda" else 3
    assert_accurate(sample, sample((rows,), width, dtype=dtype, device=kernels.device))


@pytest.mark.crossing(ops=["rms_norm"])
@each_rich([table.entry(n) for n in ("group_norm_mul_dropout", "rms_norm", "dropout_add_rms_norm_subset")])
def test_more_wide_rows_than_programs(sample, kernels, poisoned):
    rows = 101 if kernels.device == "cuda" else 3
    assert_accurate(sample, sample((rows,), 2 * 16387, device=kernels.device))


@pytest.mark.parametrize("name", ["layer_norm", "layer_norm_mul_dropout", "dropout_add_layer_norm"])
def test_a_wide_row_whose_mean_drifts(name, backend):
    x = torch.arange(70000.0, device=backend.device)[None] + 1e6
    want = torch.nn.functional.layer_norm(x.double(), x.shape[1:])
    torch.testing.assert_close(as_plain_norm(name, x)[0], want.float(), rtol=0, atol=1e-5)


@pytest.mark.crossing(backend=["reference"])
def test_wide_heads(backend, poisoned):
    sample = table.Sample(table.entry("group_norm_mul_dropout"), ("concat_ux",))
    assert_accurate(sample, sample((2,), 2 * 16387, device=backend.device))


@pytest.mark.crossing
@each(forms(ROW_OPS), ("base",))
def test_the_widest_row(sample, backend):
    if backend.name == "interpreter":
        pytest.skip("needs a GPU: the interpreter is too slow for such a row")
    assert_accurate(sample, sample((1,), 2**20, dtype=torch.float16, device=backend.device))


@each(DIFFERENTIABLE)
def test_an_empty_batch_gives_zero_gradients(sample, backend, poisoned):
    arguments = sample((3, 0), 42, device=backend.device)
    if "offsets_left" in arguments:  # the other side has rows, and all must be padding
        arguments["offsets_right"] = arguments["offsets_left"]
    leaves = trained(arguments)
    results = [result for result in call(sample.op, leaves) if is_float(result)]
    assert [result.shape for result in results] == [
        r.shape for r in call(sample.oracle, leaves) if is_float(r)
    ]
    sum(result.sum() for result in results).backward()
    for name in differentiable_names(leaves):
        assert_same(leaves[name].grad, torch.zeros_like(leaves[name]))


def broadcast_rows(tensor):
    return tensor[:1].expand(tensor.shape) if tensor.is_floating_point() else tensor


@pytest.mark.crossing
@each_rich(forms())
@pytest.mark.parametrize("layout", [every_other, transposed, from_a_wider_tensor, misaligned, broadcast_rows])
def test_strided_inputs_and_gradients(sample, layout, backend):
    arguments = {k: layout(v) if torch.is_tensor(v) else v for k, v in sample(device=backend.device).items()}
    got = run(sample, arguments, cotangent=lambda result, index: layout(cotangent(result, index)))
    copies = {k: v.contiguous().clone() if torch.is_tensor(v) else v for k, v in arguments.items()}
    want = run(
        sample, copies, cotangent=lambda result, index: layout(cotangent(result, index)).contiguous().clone()
    )
    torch.testing.assert_close(got, want)


@pytest.mark.crossing
@each_rich(DIFFERENTIABLE)
def test_the_gradient_of_a_sum(sample, backend):
    arguments = sample(device=backend.device)
    assert_accurate(sample, arguments, cotangent=lambda result, _: result.new_ones(()).expand(result.shape))


@pytest.mark.crossing
@each_rich([entry for entry in forms(DIFFERENTIABLE) if entry not in table.GATHER_OPS] + table.FLOAT8_OPS)
def test_offsets_beyond_32_bits(sample, backend):
    """test/gather/ has the gather ops' own."""
    arguments = sample((3,), 16, dtype=torch.float16, device=backend.device)
    if "seq_offsets" in arguments:
        arguments |= dict(seq_offsets=arguments["seq_offsets"] * 3)
    if "query_rows" in arguments:
        arguments |= dict(query_offsets=arguments["seq_offsets"], query_rows=3)
    buffer = torch.empty(2**31 + 4096, dtype=torch.float16, device=backend.device)
    spread = {
        name: far_apart(value, buffer, 64 * index)
        for index, (name, value) in enumerate(arguments.items())
        if name not in ("weight", "bias", "rowscale")
        and is_float(value)
        and value.dim() > 1
        and len(value) == 3
    }

    def spread_cotangent(result, index):
        values = cotangent(result, index)
        return far_apart(values, buffer, 2048) if index == 0 and "compute" not in sample.name else values

    torch.testing.assert_close(
        run(sample, arguments | spread, cotangent=spread_cotangent), run(sample, arguments)
    )


@pytest.mark.crossing
@each(DIFFERENTIABLE)
def test_nothing_given_is_written_or_returned(sample, backend):
    arguments, incoming = sample(device=backend.device), {}
    before = map_floats(torch.clone, arguments)
    got = run(sample, arguments, cotangent=lambda result, i: incoming.setdefault(i, cotangent(result, i)))
    for name in filter(lambda name: is_float(before[name]), before):
        assert_same(arguments[name], before[name])
    assert_same(incoming, {index: cotangent(value, index) for index, value in incoming.items()})
    given = {value.untyped_storage().data_ptr() for value in arguments.values() if torch.is_tensor(value)}
    assert not given & {value.untyped_storage().data_ptr() for value in got.values() if value is not None}


@each([entry for entry in ROW_OPS if "subset" not in entry.name])
def test_a_lone_rows_gradients_share_no_memory(sample, backend):
    incoming = {}
    got = run(
        sample, sample((), device=backend.device), cotangent=lambda r, i: incoming.setdefault(i, cotangent(r))
    )
    addresses = [t.untyped_storage().data_ptr() for t in (*got.values(), *incoming.values()) if t is not None]
    assert len(set(addresses)) == len(addresses)


@pytest.mark.crossing
@each_rich(DIFFERENTIABLE)
def test_a_gradient_that_is_lazily_zero(sample, backend):
    """The backward of `sgn` gives a tensor of zeros that has no memory."""

    def signs(**arguments):
        return [result.sgn() for result in filter(is_float, call(sample.op, arguments))]

    got = run(sample, sample(device=backend.device), signs)
    assert not any(value.any() for name, value in got.items() if name.startswith("d"))


@pytest.mark.crossing
@each_rich()
def test_lazily_negated_inputs(sample, backend):
    arguments = sample(device=backend.device)
    lazy = map_floats(lambda tensor: torch._neg_view(-tensor), arguments)
    torch.testing.assert_close(run(sample, lazy), run(sample, arguments))


@pytest.mark.parametrize("norm", [ops.dropout_add_layer_norm, ops.dropout_add_rms_norm])
def test_the_residual_never_aliases_an_input(norm, backend):
    x = torch.randn(2, 8, device=backend.device)
    total = norm(x, None, None, None, 0.0, 1e-5, prenorm=True)[1]
    assert_same(total, x)
    assert total.data_ptr() != x.data_ptr()


@each([entry for entry in ROW_OPS if entry.differentiable], ("base",))
def test_the_result_can_be_written_in_place(sample, backend):
    def doubled(op):
        return lambda **arguments: call(op, arguments)[0].mul_(2)

    arguments = sample(device=backend.device)
    want = run(sample, arguments, lambda **arguments: call(sample.op, arguments)[0] * 2)
    assert_same(run(sample, arguments, doubled(sample.op)), want)


@pytest.mark.crossing
@each_rich([entry for entry in DIFFERENTIABLE if entry.takes("residual") or "uvqk_bias" in entry.flags])
def test_a_loss_on_any_one_result(sample, backend, poisoned):
    arguments = sample(device=backend.device)
    for used, result in enumerate(call(sample.op, arguments)):
        if is_float(result):
            assert_accurate(
                sample, arguments, cotangent=lambda r, i, used=used: cotangent(r) if i == used else None
            )
