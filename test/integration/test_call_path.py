"""A call is prepared once for its key, and later calls must be right and checked all the same."""

import gc
import weakref

import pytest
import table
import torch
from compare import assert_accurate, assert_same, call, resolve, run, trained
from errors import faked, message
from table import KERNEL_OPS, each, each_rich, forms
from torch._subclasses.fake_tensor import FakeTensorMode

from torchnorm_ops.library import kernel_op
from torchnorm_ops.library.autograd import register_gradient
from torchnorm_ops.meta import mul_dropout as meta
from torchnorm_ops.ops.mul_dropout import mul_dropout, mul_dropout_backward
from torchnorm_ops.ops.norm import norm

ops = torch.ops.normops


def keys():
    return {(op.name, key) for op in KERNEL_OPS for key in op.prepared}


@pytest.mark.crossing
@each(forms())
def test_new_sizes_data_and_seeds_prepare_nothing(sample, kernels):
    run(sample, sample((3, 4), device=kernels.device))
    prepared = keys()
    assert prepared
    # The layer's sample of 21 tokens is ill-conditioned: half an ulp of its inputs can exceed the tolerance.
    for lead in ((2, 9), (13, 2)):
        arguments = sample(lead, device=kernels.device)
        assert_accurate(sample, arguments | ({"seed": 9} if "seed" in arguments else {}))
    assert keys() == prepared


@pytest.mark.crossing
@each_rich(forms())
def test_a_new_value_of_a_float_prepares_nothing_and_is_used(sample, kernels):
    arguments = resolve(sample(device=kernels.device))
    run(sample, arguments)
    prepared = keys()
    floats = {name: value * 1.5 for name, value in arguments.items() if type(value) is float}
    assert_accurate(sample, arguments | floats)
    assert keys() == prepared


def test_a_float_that_turns_code_off_is_told_from_one_that_does_not(kernels):
    x, weight = torch.randn(2, 64, device=kernels.device), torch.zeros(64, device=kernels.device)
    normed = ops.rms_norm(x)
    for offset in (0.0, 1.0, -1.0, 0.0):
        torch.testing.assert_close(ops.rms_norm(x, weight, weight_offset=offset), offset * normed)
    for p in (0.5, 2**-17, 0.5, 1e-9):
        mask = ops.dropout_add_rms_norm(x, None, None, None, p, 1e-5, return_dropout_mask=True, seed=1)[2]
        assert mask.all() == (p < 0.5)
    for eps in (-1.0, float("nan")):
        with pytest.raises(RuntimeError, match="eps must be at least 0"):
            ops.rms_norm(x, eps=eps)


@each_rich([table.entry("rms_norm")])
def test_new_counts_of_wide_rows(sample, kernels):
    for rows in (1, 3):
        assert_accurate(sample, sample((rows,), 16385, device=kernels.device))
    assert len(norm.prepared) == 1


def test_each_layout_and_option_gets_its_own_result(kernels):
    buffer = torch.randn(2048, device=kernels.device)
    dense = buffer[:256].view(16, 16)
    misaligned, spaced = (
        buffer[1:257].view(16, 16),
        [buffer[: 16 * n].view(16, n)[:, :16] for n in (32, 17, 48)],
    )
    for _ in range(2):
        for x in (dense, dense.T, dense.half(), dense[:8], misaligned, dense[:, :8], *spaced, dense[:0]):
            for eps in (1e-5, 1.0):
                want = torch.nn.functional.rms_norm(x, x.shape[-1:], eps=eps)
                torch.testing.assert_close(ops.rms_norm(x, eps=eps), want)
        buffer.normal_()


def test_a_lazily_negated_tensor_is_not_taken_for_a_plain_one(kernels):
    x, weight = torch.randn(2, 16, device=kernels.device)
    want = -ops.rms_norm(x, weight)
    assert_same(ops.rms_norm(x._neg_view(), weight), want)
    assert_same(ops.rms_norm(x, weight._neg_view()), want)


def test_inputs_that_were_one_tensor_may_later_differ(kernels):
    x, u = torch.randn(2, 4, 16, device=kernels.device)
    normed = ops.layer_norm_mul_dropout(x, x, None, None, 1e-5, 0.0, False) / x
    torch.testing.assert_close(ops.layer_norm_mul_dropout(x, u, None, None, 1e-5, 0.0, False), normed * u)


def spoiled(tensor):
    """In each way: dtype, device, rank, and the size of each dimension."""
    yield tensor.to(torch.int16)
    yield tensor.to("meta")
    yield tensor[None]
    yield tensor.flatten()[0]
    for dim in range(tensor.dim()):
        yield torch.cat([tensor, tensor.narrow(dim, 0, 1)], dim)


def fake_error(op, arguments):
    with FakeTensorMode() as mode:
        try:
            call(op, faked(arguments, mode))
        except RuntimeError as error:
            return str(error)
    return None


@pytest.mark.crossing
@each_rich(forms())
def test_a_call_refuses_what_a_fake_one_does_after_a_good_one(sample, kernels):
    arguments, refused = resolve(sample(device=kernels.device)), 0
    call(sample.op, arguments)
    for name in [name for name, value in arguments.items() if torch.is_tensor(value)]:
        for value in spoiled(arguments[name]):
            changed = arguments | {name: value}
            if (want := fake_error(sample.op, changed)) is not None:
                assert message(sample.op, changed) == want
                refused += 1
    assert refused


def test_a_seed_from_another_device_is_refused_after_a_good_one(kernels):
    """A decomposed export can bring one."""
    x = torch.ones(2, 8, device=kernels.device)
    mul_dropout(meta.Forward(x, x, seed=torch.tensor(1, device=x.device), p=0.5))
    for seed in (torch.tensor(1, device="meta"), torch.tensor(1.0, device=x.device)):
        with pytest.raises(RuntimeError, match="seed must be"):
            mul_dropout(meta.Forward(x, x, seed=seed, p=0.5))


@pytest.mark.crossing
@each_rich(forms())
def test_what_is_prepared_holds_no_tensor(sample, kernels):
    arguments = trained(sample(device=kernels.device))
    with torch.autograd.set_multithreading_enabled(False):  # autograd's own thread lets go of a graph late
        got = run(sample, arguments)
    storages = [
        weakref.ref(t.untyped_storage()) for t in (*arguments.values(), *got.values()) if torch.is_tensor(t)
    ]
    del arguments, got
    gc.collect()
    assert not any(storage() is not None for storage in storages)


def spread_out(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def by_columns(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


@pytest.mark.crossing
@pytest.mark.parametrize("lay_out", [spread_out, by_columns])
@table.each([entry for entry in forms() if entry.differentiable])
def test_saved_tensors_may_come_back_in_another_layout(sample, lay_out, kernels):
    arguments = sample(device=kernels.device)
    want = run(sample, arguments)
    with torch.autograd.graph.saved_tensors_hooks(lay_out, lambda tensor: tensor):
        found = run(sample, arguments)
    if sample.entry in table.ROW_OPS:
        assert_same(found, want)
    else:  # a matrix product's order of adding depends on the layout
        assert_accurate(sample, arguments, found)


@each_rich([entry for entry in table.DIFFERENTIABLE if entry.name != "hstu_layer"])
def test_a_hook_after_backward_can_read_what_was_saved(sample, device):
    first, *_ = call(sample.op, trained(sample(device=device)))
    nodes, read = [first.grad_fn], []
    for node in nodes:
        nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
    for node in {node for node in nodes if hasattr(node, "saved_tensors")}:
        node.register_hook(lambda *_, node=node: read.append(node.saved_tensors))
    first.sum().backward()
    assert read


def test_the_keys_kept_are_bounded(kernels, monkeypatch):
    monkeypatch.setattr(kernel_op, "MOST_KEYS", 3)
    for step in range(1, 9):
        ops.rms_norm(torch.ones(2, step, device=kernels.device))
        assert 1 <= len(norm.prepared) <= 3


def test_a_tensor_input_cannot_be_left_without_a_gradient_by_mistake():
    with pytest.raises(TypeError, match=r"_gated_norm must give \['row_ids'\] gradients"):
        register_gradient(mul_dropout, mul_dropout_backward, no_gradient=["seed"])
