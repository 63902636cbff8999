"""Autocast and activation checkpointing."""

import functools

import pytest
import torch
from compare import (
    Wrapped,
    assert_accurate,
    assert_same,
    call,
    compile_backend,
    is_float,
    map_floats,
    resolve,
    run,
    trained,
)
from dropouts import assert_backward_uses_the_forwards_masks, two_dropouts
from table import (
    DIFFERENTIABLE,
    HSTU_OPS,
    MLP_OPS,
    ROW_OPS,
    SPATIAL_OPS,
    each,
    each_rich,
    entry,
    forms,
    one_per_private_op,
)
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def under_autocast(function, device, dtype):
    return torch.autocast(device, dtype)(lambda **arguments: function(**arguments))


@each(forms(ROW_OPS) + SPATIAL_OPS)
@HALVES
def test_autocast_leaves_the_norms_alone(sample, dtype, device):
    single = sample(device=device)
    for arguments in (single, map_floats(lambda t: t.to(dtype) if t.dim() > 1 else t, single)):
        assert_same(run(sample, arguments, under_autocast(sample.op, device, dtype)), run(sample, arguments))


@pytest.mark.crossing
@each(MLP_OPS + HSTU_OPS)
@HALVES
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_runs_products_in_its_dtype(sample, dtype, compiled, device):
    halved = sample(dtype=dtype, device=device)
    caches = {name: value for name, value in halved.items() if name.endswith("_cache")}  # are never cast
    arguments = map_floats(torch.Tensor.float, halved) | caches
    module = Wrapped(sample.op, arguments)
    function = module.through(
        torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module
    )
    got = run(sample, arguments, under_autocast(function, device, dtype))
    results = {value.dtype for name, value in got.items() if name.startswith("result") and value is not None}
    has_a_skip = sample.name in ("rms_norm_mlp", "hstu_compute_output", "hstu_layer")
    assert results == {torch.float32 if has_a_skip else dtype}
    assert {value.dtype for name, value in got.items() if name.startswith("d")} <= {torch.float32}
    assert_accurate(sample, halved, map_floats(lambda t: t.to(dtype), got))


@each([entry("hstu_mha")], ("base",))
def test_autocast_takes_attention_from_float8(sample, device):
    narrow = map_floats(lambda t: t.to(torch.float8_e4m3fn), sample(device=device))
    found = call(under_autocast(sample.op, device, torch.bfloat16), narrow)
    assert_same(found, call(sample.op, map_floats(torch.Tensor.bfloat16, narrow)))


def save_our_ops(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op.namespace == "normops" else CheckpointPolicy.PREFER_RECOMPUTE


def selective(policy):
    return dict(
        use_reentrant=False, context_fn=functools.partial(create_selective_checkpoint_contexts, policy)
    )


CHECKPOINTS = {
    "reentrant": dict(use_reentrant=True),
    "non-reentrant": dict(use_reentrant=False),
    "saving ours": selective(save_our_ops),
    "saving products": selective([torch.ops.aten.mm.default, torch.ops.aten.addmm.default]),
}


@pytest.mark.crossing
@each(DIFFERENTIABLE)
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointing_equals_the_plain_run(sample, kind, device):
    def gradients(wrap):
        arguments = resolve(sample(device=device))
        arguments |= dict(seed=None) if "seed" in arguments else {}
        module = Wrapped(sample.op, arguments)
        inputs = module.inputs(trained(arguments))
        torch.manual_seed(1)
        sum(result.square().sum() for result in wrap(module, *inputs) if is_float(result)).backward()
        return [tensor.grad for tensor in inputs]

    assert_same(
        gradients(functools.partial(checkpoint, **CHECKPOINTS[kind])), gradients(torch.nn.Module.__call__)
    )


@pytest.mark.crossing
@each_rich(one_per_private_op())
@pytest.mark.parametrize("kind", ["non-reentrant", "saving ours"])
def test_compiled_checkpointing(sample, kind, device):
    arguments = resolve(sample(device=device))
    module = Wrapped(sample.op, arguments)

    @torch.compile(fullgraph=True, backend=compile_backend(device))
    def checkpointed(*inputs):
        return checkpoint(module, *inputs, **CHECKPOINTS[kind])

    assert_accurate(sample, arguments, run(sample, arguments, module.through(checkpointed)))


@pytest.mark.crossing(kind=["non-reentrant"])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_compiled_checkpointing_keeps_the_mask(kind, device):
    function = torch.compile(lambda x: checkpoint(two_dropouts, x, **CHECKPOINTS[kind]), fullgraph=True)
    assert_backward_uses_the_forwards_masks(function, device)
