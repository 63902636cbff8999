"""An op that rounds inside does so exactly where its formula says, forward and for its weights' gradients."""

import pytest
import table
import torch
import torch.nn.functional as F
from compare import call, cotangent
from torch._inductor import aoti_compile_and_package, aoti_load_package

ops = torch.ops.normops
WIDTH = 256


@pytest.fixture
def data(backend):
    dtype = torch.float16 if backend.name == "interpreter" else torch.bfloat16
    return table.Data((64,), WIDTH, dtype, backend.device)


def rms(z):
    return F.rms_norm(z.double(), z.shape[-1:], eps=1e-6)


def layer(z):
    return F.layer_norm(z.double(), z.shape[-1:], eps=1e-6)


def assert_has_the_bits(got, want):
    """But for the few values that float32 arithmetic leaves on the other side of a tie."""
    assert (got != want.to(got.dtype)).float().mean() < 0.002


@pytest.mark.crossing(norm=[layer], prenorm=[True])
@pytest.mark.parametrize("form", ["", "_subset", "_parallel_residual"])
@pytest.mark.parametrize("norm", [rms, layer])
@pytest.mark.parametrize("prenorm", [False, True])
@pytest.mark.parametrize(("round_sum", "round_before_weight"), [(True, False), (False, True), (True, True)])
def test_dropout_add(form, norm, prenorm, round_sum, round_before_weight, data):
    x, residual, weight = data.rows(), data.rows(), data.vector().float().requires_grad_()
    arguments = dict(x0=x, residual=residual, dropout_p=0.0, epsilon=1e-6, prenorm=prenorm)
    arguments |= dict(round_sum=round_sum, round_before_weight=round_before_weight)
    if "parallel" in form:
        arguments |= dict(x1=None, weight0=weight, bias0=None, weight1=weight, bias1=None)
    else:
        arguments |= dict(weight=weight, bias=None)
    if "subset" in form:
        every_row = torch.arange(1, 65, device=x.device)
        arguments |= dict(x0_subset=every_row, out_subset=every_row, out_numrows=64)
    out = call(getattr(ops, f"dropout_add_{norm.__name__}_norm{form}"), arguments)["parallel" in form]
    normed = norm(x + residual if round_sum else x.double() + residual)
    normed = normed.to(x.dtype).double() if round_before_weight else normed
    assert_has_the_bits(out, normed * weight)
    if round_sum or not prenorm:  # or backward has only the rounded sum
        assert_weight_gradient(out, weight, normed)


def assert_weight_gradient(out, weight, factor):
    """A rounding that is missed or added moves nearly every column's sum."""
    (got,) = torch.autograd.grad(out, weight, cotangent(out), retain_graph=True)
    assert (got - (cotangent(out).double() * factor).sum(0)).abs().median() < 1e-5


def test_round_sum_follows_the_dtype_of_the_returned_sum(data):
    x, scale = data.rows(), data.vector()
    for options, total in (({}, x * scale), (dict(residual_in_fp32=True), x.double() * scale)):
        out, _, _ = ops.dropout_add_rms_norm(
            x, None, None, None, 0.0, 1e-6, None, scale, round_sum=True, **options
        )
        assert_has_the_bits(out, rms(total))


@pytest.mark.parametrize("norm", [rms, layer])
@pytest.mark.parametrize("float32_residual", [False, True])
def test_add_modulated(norm, float32_residual, data):
    x, residual = data.rows(), data.rows(torch.float32 if float32_residual else None)
    gate, scale, shift = data.vector(), data.vector().float().requires_grad_(), data.vector()
    out, total = getattr(ops, f"add_modulated_{norm.__name__}_norm")(x, residual, gate, scale, shift)
    want = (residual + gate.double() * x).to(residual.dtype)
    assert_has_the_bits(total, want)
    assert_has_the_bits(out, norm(want) * (1 + scale) + shift)
    assert_weight_gradient(out, scale, norm(want))


@pytest.mark.parametrize("round_before_weight", [False, True])
class TestBeforeTheWeight:
    @pytest.fixture
    def weighted(self, round_before_weight, data):
        return lambda z: rms(z).to(data.dtype).double() if round_before_weight else rms(z)

    @pytest.mark.parametrize("float32_residual", [False, True])
    def test_sandwich(self, float32_residual, round_before_weight, weighted, data):
        x, residual = data.rows(), data.rows(torch.float32 if float32_residual else None)
        weight0, weight1 = [data.vector().float().requires_grad_() for _ in range(2)]
        options = dict(weight_offset=1.0, round_before_weight=round_before_weight)
        out, total = ops.sandwich_rms_norm(x, residual, weight0, weight1, **options)
        assert_has_the_bits(total, residual + (weighted(x) * (weight0 + 1)).to(x.dtype))
        assert_has_the_bits(out, weighted(total) * (weight1 + 1))
        assert_weight_gradient(total, weight0, weighted(x))
        assert_weight_gradient(out, weight1, weighted(total))

    @pytest.mark.parametrize("norm_before_gate", [False, True])
    def test_gated(self, norm_before_gate, round_before_weight, weighted, data):
        x, gate, weight = data.rows(), data.rows(), data.vector().float().requires_grad_()
        options = dict(norm_before_gate=norm_before_gate, round_before_weight=round_before_weight)
        out, factor = ops.gated_rms_norm(x, gate, weight, 1e-6, **options), F.silu(gate.double())
        unweighted = weighted(x) * factor if norm_before_gate else weighted(x * factor)
        assert_has_the_bits(out, unweighted * weight)
        assert_weight_gradient(out, weight, unweighted)

    def test_rope(self, round_before_weight, weighted, data):
        x, weight, cos, sin = data.rows(), data.vector().float().requires_grad_(), data.rows(), data.rows()

        def rotated(cos, sin):
            return ops.rms_norm_rope(x[:, None], weight, cos, sin, round_before_weight=round_before_weight)[
                :, 0
            ]

        first, second = (normed := weighted(x) * weight).chunk(2, -1)
        assert_has_the_bits(rotated(cos, sin), normed * cos + torch.cat([-second, first], -1) * sin)
        assert_weight_gradient(rotated(cos, sin * 0), weight, weighted(x) * cos)


@pytest.mark.release
def test_a_package_keeps_the_roundings(device, tmp_path):
    class Chain(torch.nn.Module):
        def forward(self, x, residual, weight):
            return (
                ops.rms_norm(x, weight, round_before_weight=True),
                ops.dropout_add_rms_norm(x, residual, weight, None, 0.0, 1e-6, round_sum=True)[0],
                *ops.sandwich_rms_norm(x, residual, weight, weight),
            )

    data = table.Data((64,), WIDTH, torch.bfloat16, device)
    inputs = data.rows(), data.rows(), data.vector()
    with torch._inductor.config.patch({"aot_inductor.compile_wrapper_opt_level": "O0"}):
        path = aoti_compile_and_package(
            torch.export.export(Chain(), inputs), package_path=str(tmp_path / "m.pt2")
        )
    for got, want in zip(aoti_load_package(path)(*inputs), Chain()(*inputs), strict=True):
        assert_has_the_bits(got, want)
