"""FSDP frees a parameter's storage between uses. Reading it would crash the process, so an op raises."""

import pytest
import table
import torch
from compare import Wrapped, assert_same, call, differentiable_names, resolve, trained
from errors import message
from exports import decomposed
from table import DIFFERENTIABLE, HSTU_OPS, ROW_OPS, each, each_rich, forms, one_per_private_op

FREED = "must have memory, got a tensor whose storage has been freed"
UNSAVED = dict(
    rope=("x",),
    rms_norm_mlp=("x",),
    hstu_compute_output=("x",),
    concat_2D_jagged=("values_left", "values_right"),
    split_2D_jagged=("values",),
    slice_2D_jagged=("values",),
    add_position_embeddings=("x", "seq_offsets", "num_targets", "time_boundaries", "timestamps"),
    sampled_softmax_loss=("positives", "negatives"),
)


def free(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def in_a_flat_buffer(tensor):
    """As FSDP1 keeps parameters. Once freed, its address is its offset."""
    return torch.stack([tensor, tensor])[1]


def needing_a_copy(tensor):
    return torch.stack([tensor, tensor], -1).transpose(0, -2).contiguous().transpose(0, -2)[..., 0]


def assert_each_operand_is_named(op, arguments, layouts=(torch.clone, in_a_flat_buffer, needing_a_copy)):
    call(op, arguments)  # a prepared call must not let one through
    for name in [name for name, value in arguments.items() if torch.is_tensor(value)]:
        for layout in layouts:
            changed = arguments | {name: free(layout(arguments[name]))}
            assert message(op, changed).startswith(f"{name} {FREED}")


@each(forms())
def test_forward(sample, backend):
    assert_each_operand_is_named(sample.op, resolve(sample((2, 3), device=backend.device)))


@each([entry for entry in forms(ROW_OPS) if entry.takes("x0_subset")], ("base",))
def test_indices_that_need_flattening(sample, device):
    arguments = resolve(sample(device=device))
    arguments |= {name: arguments[name].view(6, 5) for name in ("x0_subset", "out_subset")}
    assert_each_operand_is_named(sample.op, arguments)


@each(HSTU_OPS, ("base",))
def test_autocast(sample, device):
    with torch.autocast(device):
        assert_each_operand_is_named(sample.op, resolve(sample(device=device)))


@each_rich(one_per_private_op())
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.autograd.forward_ad.dual_level])
def test_other_paths(sample, mode, device):
    arguments = resolve(sample(device=device))
    with mode():
        assert_each_operand_is_named(sample.op, arguments, layouts=[torch.clone])


def test_a_transform_and_a_decomposed_export(device):
    sample = table.Sample(table.entry("layer_norm"))
    arguments = sample(device=device)
    module = Wrapped(sample.op, arguments)
    x, weight, bias = module.inputs(arguments)
    program, vmapped = decomposed(module, (x, weight, bias)), torch.vmap(module, (0, None, None))
    for function in (program, vmapped):
        with pytest.raises(RuntimeError, match=f"x {FREED}"):
            function(free(x.clone()), weight, bias)


@pytest.mark.crossing
@each_rich(one_per_private_op(DIFFERENTIABLE))
@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_raises_until_the_storage_is_back(sample, create_graph, backend):
    arguments = trained(resolve(sample((2, 3), device=backend.device)))
    inputs = [arguments[name] for name in differentiable_names(arguments)]
    result = call(sample.op, arguments)[0]
    arguments["incoming"] = incoming = torch.ones_like(result)

    def backward():
        options = dict(retain_graph=True, create_graph=create_graph, allow_unused=True)
        return torch.autograd.grad(result, inputs, incoming, **options)

    want = backward()
    unsaved = ("residual", *UNSAVED.get(sample.name, ()))
    for name in [name for name, value in arguments.items() if torch.is_tensor(value) and name not in unsaved]:
        storage = arguments[name].untyped_storage()
        contents = storage.clone()
        free(arguments[name])
        # A channels-last gradient is first permuted by PyTorch, which has its own message.
        is_viewed_first = name == "incoming" and "last" in sample.flags
        with pytest.raises(RuntimeError, match="storage of size 0" if is_viewed_first else FREED):
            backward()
        storage.resize_(contents.nbytes()).copy_(contents)
    assert_same(backward(), want)
