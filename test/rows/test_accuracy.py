"""Results and gradients against the float64 oracle."""

import functools
import itertools
import random

import hypothesis.strategies as st
import pytest
import table
import torch
from compare import (
    assert_accurate,
    assert_same,
    call,
    differentiable_names,
    is_float,
    map_floats,
    resolve,
    run,
)
from hypothesis import HealthCheck, given, settings
from interpreter import programs_in_reverse
from table import DIFFERENTIABLE, OPS, ROW_OPS, Sample, each, each_rich, forms

ops = torch.ops.normops


def test_the_table_has_every_public_op():
    public = {name for name in table.registered_names() if not name.startswith("_")}
    assert public == {entry.name for entry in (*OPS, table.APPEND)}


@each()
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_dtypes(sample, dtype, backend, poisoned):
    assert_accurate(sample, sample(dtype=dtype, device=backend.device))


@each()
def test_float64(sample, device):
    arguments = sample(dtype=torch.float64, device=device)
    torch.testing.assert_close(
        run(sample, arguments), run(sample, arguments, sample.oracle), rtol=1e-11, atol=1e-11
    )


@each_rich([entry for entry in OPS if "mha" not in entry.name])
def test_other_operands_may_be_float32(sample, backend):
    arguments = sample(device=backend.device)
    first = [next(iter(arguments)), *{"x1", "values_right"} & arguments.keys()]
    arguments |= {name: arguments[name].half() for name in first}
    if "query_rows" in arguments:  # as its sample has them in 16 bits
        arguments["query_offsets"] = arguments["seq_offsets"]
    got = run(sample, arguments)
    assert_accurate(sample, arguments, got)
    is_wider = sample.name in ("hstu_compute_output", "sampled_softmax_loss")
    assert got["result 0"].dtype == (torch.float32 if is_wider or sample.quantizes else torch.float16)


@pytest.mark.crossing(entry=[*ROW_OPS, table.entry("hstu_mha")])
@pytest.mark.parametrize("entry", OPS, ids=lambda entry: entry.name)
def test_each_flag_and_each_pair(entry):
    for flags in itertools.combinations_with_replacement(entry.flags, 2):
        sample = Sample(entry, flags)
        assert_accurate(sample, sample((11,), dtype=torch.float16))


def flag_mixes(flags):
    """A few sets of flags. For any two and a third that might hide their fault, one has just the two."""
    generator, mixes = random.Random(0), []
    triples = {(a, b, off) for a, b in itertools.combinations(flags, 2) for off in flags if off not in (a, b)}
    while triples:
        candidates = [tuple(flag for flag in flags if generator.random() < 0.6) for _ in range(50)]
        covered = {
            mix: {(a, b, off) for a, b, off in triples if a in mix and b in mix and off not in mix}
            for mix in candidates
        }
        mixes.append(max(covered, key=lambda mix: len(covered[mix])))
        triples -= covered[mixes[-1]]
    return mixes or [tuple(flags)]


@pytest.mark.crossing
@pytest.mark.parametrize(
    "sample",
    [Sample(entry, mix) for entry in forms() for mix in flag_mixes(entry.flags)],
    ids=lambda sample: "-".join((sample.name, *sample.flags)),
)
def test_each_pair_of_flags_in_the_kernels(sample, kernels):
    """Each mix costs a compilation, so pairs share them."""
    assert_accurate(sample, sample((11,), dtype=torch.float16, device=kernels.device))


@pytest.mark.crossing(backend=["reference"])
@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    sample=st.sampled_from(table.samples(forms(ROW_OPS))),
    lead=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    width=st.integers(8, 300) | st.sampled_from([511, 512, 513, 768, 1025]),
)
def test_any_shape(sample, lead, width, backend, poisoned):
    if "num_heads" in sample():
        lead, width = lead[:2], width * 3
    assert_accurate(sample, sample(lead, width, device=backend.device))


@each(forms(ROW_OPS), ("base",))
@pytest.mark.parametrize("width", [1, 2, 3])
def test_narrow_rows(sample, width, backend):
    arguments = sample((4,), width, device=backend.device)
    arguments |= {name: 0.01 for name in ("eps", "epsilon") if sample.takes(name)}
    # The input's gradient nearly cancels. Its terms are 1/σ <= 10 times values below 4.
    assert_accurate(sample, arguments, scale=40.0)


@each([entry for entry in ROW_OPS if "subset" not in entry.name], ("base",))
def test_a_lone_row_needs_no_leading_dimension(sample, backend):
    assert_accurate(sample, sample((), device=backend.device))


@pytest.mark.crossing
@each(DIFFERENTIABLE)
def test_gradcheck_and_gradgradcheck(sample):
    arguments = resolve(sample((11,), 6, dtype=torch.float64))
    names = differentiable_names(arguments)

    def function(*inputs):
        results = call(sample.op, arguments | dict(zip(names, inputs, strict=True)))
        return tuple(filter(is_float, results))

    inputs = [arguments[name].requires_grad_() for name in names]
    options = dict(fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, inputs, **options)


@pytest.mark.crossing
@each_rich(forms(DIFFERENTIABLE))
def test_each_gradient_alone(sample, backend):
    arguments = sample(device=backend.device)
    everything = run(sample, arguments, cotangent=lambda result, _: torch.ones_like(result))
    for name in differentiable_names(arguments):
        leaf = arguments[name].clone().requires_grad_()
        results = filter(is_float, call(sample.op, arguments | {name: leaf}))
        (grad,) = torch.autograd.grad(sum(result.sum() for result in results), leaf)
        torch.testing.assert_close(grad, everything[f"d{name}"])


@pytest.mark.crossing(dtype=[torch.float32])
@each(forms())
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)  # float32 shows a sum's order
def test_repeatable(sample, dtype, backend):
    """A GPU starts programs in any order. The interpreter has to be told to take another."""
    arguments = sample((600 if sample.entry in ROW_OPS else 40,), dtype=dtype, device=backend.device)
    first = run(sample, arguments)
    with programs_in_reverse():
        assert_same(run(sample, map_floats(torch.clone, arguments)), first)


def test_round_before_weight_is_llamas_order(backend):
    dtype = torch.bfloat16 if backend.device == "cuda" else torch.float16
    x, weight = (
        torch.randn(64, 256, device=backend.device).to(dtype),
        torch.randn(256, device=backend.device).to(dtype),
    )
    llama = weight * torch.nn.functional.rms_norm(x.double(), (256,), eps=1e-5).to(dtype)
    differing = [
        (ops.rms_norm(x, weight, round_before_weight=r) != llama).float().mean() for r in (True, False)
    ]
    assert differing[0] < 0.001
    assert differing[1] > 0.1


@each([entry for entry in ROW_OPS if "prenorm" in entry.flags], ("base",))
def test_result_dtypes_of_the_residual_ops(sample, backend):
    arguments = sample(dtype=torch.float16, device=backend.device) | dict(prenorm=True)

    def dtypes(**changes):
        out, *_, total = filter(is_float, call(sample.op, arguments | changes))
        return out.dtype, total.dtype

    half, single = torch.float16, torch.float32
    assert dtypes(residual_in_fp32=True) == (half, half)
    assert dtypes(residual=arguments["residual"].float()) == (half, single)
    assert dtypes(residual=None) == (half, half)
    assert dtypes(residual=None, residual_in_fp32=True) == (half, single)
    assert dtypes(out_dtype=single) == (single, half)


def test_rms_norm_out_dtype_is_not_rounded_on_the_way(backend):
    x = torch.randn(4, 24, device=backend.device).half()
    torch.testing.assert_close(ops.rms_norm(x, out_dtype=torch.float32), ops.rms_norm(x.float()))


@pytest.mark.parametrize("name", ["dropout_add_layer_norm_subset", "dropout_add_rms_norm_subset"])
class TestSubset:
    @pytest.mark.parametrize("prenorm", [False, True])
    def test_a_row_without_output_adds_nothing_to_the_parameters(self, name, prenorm, backend):
        sample, index = Sample(table.entry(name)), functools.partial(torch.tensor, device=backend.device)
        arguments = sample((2,), device=backend.device) | dict(prenorm=prenorm, out_numrows=3)
        arguments |= dict(x0_subset=index([2, 0, 1, 0]), out_subset=index([3, 1, 2, 0]))
        clean = run(sample, arguments)
        assert_accurate(sample, arguments, clean)
        arguments["residual"][3] = torch.nan
        poisoned = run(sample, arguments)
        assert_same(*[{key: found[key] for key in found if key != "result 1"} for found in (poisoned, clean)])

    def test_every_row_dropped(self, name, backend):
        sample = Sample(table.entry(name), ("prenorm", "layerscale"))
        arguments = sample((2,), device=backend.device)
        arguments |= dict(x0=arguments["x0"][:0], x0_subset=arguments["x0_subset"] * 0, out_numrows=2)
        assert_accurate(sample, arguments)

    def test_without_indices_it_is_the_basic_form(self, name):
        basic = Sample(table.entry(name.removesuffix("_subset")), ("prenorm", "layerscale"))
        ignored = dict(rowscale_const=3.0, out_numrows=7)
        assert_same(run(basic, basic() | ignored, getattr(ops, name)), run(basic, basic()))

    def test_kernels_stay_in_bounds_on_bad_indices(self, name, kernels, disarmed):
        sample = Sample(table.entry(name), ("prenorm",))
        arguments = sample((2,), device=kernels.device)
        bad = torch.tensor([-5, 3, 2**31 + 1, -(2**40)], device=kernels.device)
        _, total, _ = call(sample.op, arguments | dict(x0_subset=bad, out_subset=bad))
        assert_same(total, arguments["residual"])
