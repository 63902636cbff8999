"""torch.func, forward-mode AD and double backward, against the same transform of the oracle."""

import functools

import pytest
import table
import torch
from compare import cotangent, differentiable_names, resolve
from derivatives import as_function, assert_close_to_exact, grad, loss
from table import DIFFERENTIABLE, each, each_rich
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

ops = torch.ops.normops


def tangents(inputs):
    return tuple(cotangent(tensor, index) for index, tensor in enumerate(inputs))


def jvp(function, inputs):
    return torch.func.jvp(function, inputs, tangents(inputs))


def dual_numbers(function, inputs):
    with forward_ad.dual_level():
        results = function(*map(forward_ad.make_dual, inputs, tangents(inputs)))
        return [tuple(forward_ad.unpack_dual(result)) for result in results]


def double_backward(function, inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    first = torch.autograd.grad(loss(function)(*inputs), inputs, create_graph=True)
    return torch.autograd.grad(
        sum((g * t).sum() for g, t in zip(first, tangents(inputs), strict=True)), inputs
    )


@pytest.mark.crossing
@each(DIFFERENTIABLE)
@pytest.mark.parametrize("transform", [grad, jvp, dual_numbers, double_backward])
def test_derivatives(sample, transform, device):
    got = transform(*as_function(sample.op, resolve(sample(device=device))))
    exact = resolve(sample(dtype=torch.float64))
    exact |= {name: exact[name].float().double() for name in differentiable_names(exact)}
    want = transform(*as_function(sample.op, exact))  # gradcheck has vouched for float64
    assert_close_to_exact(torch.utils._pytree.tree_map(torch.Tensor.cpu, got), want)
    if transform is not double_backward:
        return
    assert_close_to_exact(want, transform(*as_function(sample.oracle, exact)))


@pytest.mark.crossing
@each(DIFFERENTIABLE)
def test_transforms_agree_with_autograd(sample, device):
    function, inputs = as_function(sample.op, resolve(sample(device=device)))
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    want = torch.autograd.grad(loss(function)(*leaves), leaves)
    assert_close_to_exact(grad(function, inputs), want)
    slope = sum((g * t).sum() for g, t in zip(want, tangents(inputs), strict=True))
    torch.testing.assert_close(jvp(loss(function), inputs)[1], slope, rtol=1e-4, atol=1e-4)


@each()
@pytest.mark.filterwarnings("error:.*performance drop.*")
def test_vmap_equals_a_loop(sample, device):
    function, inputs = as_function(sample.op, resolve(sample(device=device)))
    for mapped in (range(len(inputs)), [0], [len(inputs) - 1]):
        dims = tuple(0 if i in mapped else None for i in range(len(inputs)))
        pairs = [torch.stack([t, t + 1]) if i in mapped else t for i, t in enumerate(inputs)]
        looped = [function(*[t[b] if i in mapped else t for i, t in enumerate(pairs)]) for b in range(2)]
        assert_close_to_exact(
            torch.vmap(function, dims)(*pairs), [torch.stack(r) for r in zip(*looped, strict=True)]
        )


@each_rich(DIFFERENTIABLE)
def test_per_sample_gradients(sample, device):
    function, (first, *rest) = as_function(sample.op, resolve(sample(device=device)))
    batch = torch.stack([first, first * 2])
    got = torch.vmap(lambda x: grad(function, (x, *rest)))(batch)
    assert_close_to_exact([g[1] for g in got], grad(function, (batch[1], *rest)))


def test_vmap_randomness(device):
    def dropped(x):
        return ops.layer_norm_mul_dropout(x, x, None, None, 1e-5, 0.5, True)

    x = torch.randn(4, 64, device=device).expand(2, 4, 64)
    assert torch.equal(*torch.vmap(dropped, randomness="same")(x))
    assert not torch.equal(*torch.vmap(dropped, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(dropped)(x)


def test_vmap_over_offsets_is_refused():
    arguments = resolve(table.Sample(table.entry("hstu_mha"))())
    with pytest.raises(RuntimeError, match="seq_offsets must be the same for the whole of a vmap"):
        torch.vmap(lambda offsets: ops.hstu_mha(**arguments | dict(seq_offsets=offsets)))(
            arguments["seq_offsets"][None]
        )


@each_rich([table.entry(name) for name in ("layer_norm_mul_dropout", "dropout_add_rms_norm_subset")])
def test_a_compiled_transform(sample, device):
    function, inputs = as_function(sample.op, resolve(sample(device=device)))
    transformed = torch.func.grad(loss(function))
    assert_close_to_exact(
        torch.compile(transformed, backend="aot_eager", fullgraph=True)(*inputs), transformed(*inputs)
    )


def test_a_compiled_transform_of_attention_is_refused():
    sample = table.Sample(table.entry("hstu_mha"))
    function, inputs = as_function(sample.op, resolve(sample()))
    with pytest.raises(RuntimeError, match="transform HSTU attention outside"):
        torch.compile(torch.func.grad(loss(function)), backend="aot_eager", fullgraph=True)(*inputs)


@pytest.mark.crossing
@each(DIFFERENTIABLE)
def test_double_backward_under_saved_tensor_hooks(sample, device):
    function, inputs = as_function(sample.op, resolve(sample(device=device)))
    want = double_backward(function, inputs)
    with torch.autograd.graph.save_on_cpu():
        assert_close_to_exact(double_backward(function, inputs), want)
    checkpointed = functools.partial(checkpoint, function, use_reentrant=False)
    assert_close_to_exact(double_backward(checkpointed, inputs), want)


@pytest.mark.parametrize("used", range(4))
def test_double_backward_through_one_result_of_the_layer(used, device):
    sample = table.Sample(table.entry("hstu_preprocess_and_attention"), ("prefill",))

    def second_derivatives(op, **options):
        function, inputs = as_function(op, resolve(sample(**options)))
        return [grad.cpu() for grad in double_backward(lambda *inputs: [function(*inputs)[used]], inputs)]

    want = second_derivatives(sample.oracle, dtype=torch.float64)
    assert_close_to_exact(second_derivatives(sample.op, device=device), want)


@pytest.mark.crossing
@each_rich(DIFFERENTIABLE)
def test_a_gradient_penalty_inside_a_checkpoint(sample, device):
    function, inputs = as_function(sample.op, resolve(sample(device=device)))
    inputs = [tensor.requires_grad_() for tensor in inputs]

    def penalty(*inputs):
        grads = torch.autograd.grad(loss(function)(*inputs), inputs, create_graph=True)
        return sum(grad.square().sum() for grad in grads)

    got = torch.autograd.grad(checkpoint(penalty, *inputs, use_reentrant=False), inputs)
    assert_close_to_exact(got, torch.autograd.grad(penalty(*inputs), inputs))


@each_rich(DIFFERENTIABLE)
def test_batched_gradients_equal_a_loop(sample, device):
    function, inputs = as_function(sample.op, resolve(sample(device=device)))
    results = function(*[tensor.requires_grad_() for tensor in inputs])

    def pull_back(*incoming, **options):
        return torch.autograd.grad(results, inputs, incoming, retain_graph=True, **options)

    pairs = [torch.stack([cotangent(result, 0), cotangent(result, 1)]) for result in results]
    looped = [pull_back(*[pair[index] for pair in pairs]) for index in range(2)]
    want = [torch.stack(grads) for grads in zip(*looped, strict=True)]
    assert_close_to_exact(pull_back(*pairs, is_grads_batched=True), want)
    assert_close_to_exact(torch.vmap(pull_back)(*pairs), want)
