"""Writing to a result in place gives the right gradients. Where backward reads that result, it raises."""

import pytest
import table
import torch
from compare import Wrapped, assert_same, call, comparable, is_float, resolve, run
from derivatives import as_function, assert_close_to_exact, grad
from exports import decomposed
from table import DIFFERENTIABLE, each, one_per_private_op

OVERWRITTEN = "modified by an inplace operation"


def read_by_backward(sample, arguments):
    """The positions of those results."""
    names = [result.name for result in sample.op.default._schema.returns]
    saved = {"residual_out"}
    if arguments.get("prefill") and not (
        arguments["recompute_uvqk_in_backward"] or arguments.get("silu_qkv")
    ):
        saved = {"k", "v"}
    return {index for index, name in enumerate(names) if name in saved}


def doubled(function, multiply, spared=()):
    def wrapped(**arguments):
        results = enumerate(map(comparable, call(function, arguments)))
        return [multiply(r, 2) if is_float(r) and i not in spared else r for i, r in results]

    return wrapped


def assert_in_place_changes_nothing(sample, arguments, function, wrap=lambda function: function):
    spared = read_by_backward(sample, arguments)
    got = run(sample, arguments, wrap(doubled(function, torch.Tensor.mul_, spared)))
    assert_same(got, run(sample, arguments, wrap(doubled(function, torch.mul, spared))))


@pytest.mark.crossing
@each(DIFFERENTIABLE)
def test_eager(sample, backend):
    assert_in_place_changes_nothing(sample, sample((9,), device=backend.device), sample.op)


@pytest.mark.crossing
@each([*one_per_private_op(), table.entry("hstu_compute_uqvk")], ("base",))
@pytest.mark.parametrize("where", ["inside", "after"])
def test_compiled(sample, where, device):
    arguments, compiled = resolve(sample(device=device)), torch.compile(fullgraph=True, backend="aot_eager")
    if where == "inside":
        assert_in_place_changes_nothing(sample, arguments, sample.op, wrap=compiled)
    else:
        module = Wrapped(sample.op, arguments)
        assert_in_place_changes_nothing(sample, arguments, module.through(compiled(module)))


@pytest.mark.crossing
@each(one_per_private_op(), ("base",))
def test_a_decomposed_export(sample, device):
    arguments = resolve(sample(device=device))
    module = Wrapped(sample.op, arguments)
    program = decomposed(module, module.inputs(arguments))
    assert_in_place_changes_nothing(sample, arguments, module.through(program))


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("dropout_add_rms_norm", "prenorm"),
        ("add_modulated_layer_norm", "weight"),
        ("sandwich_rms_norm", "weight_offset"),
        ("hstu_preprocess_and_attention", "prefill"),
    ],
)
def test_a_result_that_backward_reads_is_guarded(name, flag, backend):
    sample = table.Sample(table.entry(name), (flag,))
    with pytest.raises(RuntimeError, match=OVERWRITTEN):
        run(sample, sample(device=backend.device), doubled(sample.op, torch.Tensor.mul_))


@each(DIFFERENTIABLE)
def test_a_transform_is_right_or_raises(sample, device):
    """It differentiates the PyTorch formula, whose steps may keep any result."""
    arguments = resolve(sample(device=device))
    want = grad(*as_function(doubled(sample.op, torch.mul), arguments))
    try:
        got = grad(*as_function(doubled(sample.op, torch.Tensor.mul_), arguments))
    except RuntimeError as error:
        assert OVERWRITTEN in str(error)
    else:
        assert_close_to_exact(got, want)
