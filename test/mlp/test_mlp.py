"""What the op table's generic tests do not cover for `gated_mlp` and `rms_norm_mlp`."""

import pytest
import table
import torch
import torch.nn.functional as F
from compare import Wrapped, assert_accurate, assert_same, call, cotangent, run, trained
from exports import decomposed
from mlp_inputs import BLOCK, GATED, LAYOUTS, WEIGHTS, laid_out, sized_block
from table import MLP_OPS, each
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch.utils.flop_counter import FlopCounterMode

ACTIVATIONS = {"silu": F.silu, "gelu_tanh": lambda z: F.gelu(z, approximate="tanh")}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_may_be_views_of_one_tensor(layout, backend):
    assert_accurate(BLOCK, laid_out(BLOCK(device=backend.device), layout))


@pytest.mark.parametrize("hidden_size", [0, 1, 1031])
def test_any_hidden_size(hidden_size, backend, poisoned):
    assert_accurate(BLOCK, sized_block(5, 24, hidden_size, device=backend.device))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_activation_and_its_slope_far_from_zero(activation, backend):
    """With these weights, the op gives act(x0)·x1."""
    z = torch.tensor([-1e30, -1e15, -90, -21, -9, -3, -0.5, 0, 0.5, 3, 9, 21, 90, 1e15, 1e30])
    x = torch.stack([z, torch.ones_like(z)], 1).to(backend.device).requires_grad_()
    first, second = torch.eye(2, device=backend.device).split(1)
    out = GATED.op(x, first, second, x.new_ones(1, 1), activation=activation)
    exact = z.double().requires_grad_()
    want = ACTIVATIONS[activation](exact)
    slopes = [torch.autograd.grad(y.sum(), t)[0].cpu() for y, t in ((out, x), (want, exact))]
    torch.testing.assert_close(out[:, 0].cpu(), want.float(), rtol=1e-5, atol=1e-12)
    torch.testing.assert_close(slopes[0][:, 0], slopes[1].float(), rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_float32_stream_stays_float32(dtype, backend):
    arguments = BLOCK(dtype=dtype, device=backend.device)
    arguments["residual"] = arguments["residual"].float() * 1.001
    assert_accurate(BLOCK, arguments)
    arguments["down_weight"].zero_()
    assert_same(BLOCK.op(**arguments), arguments["x"] + arguments["residual"])


@each(MLP_OPS)
def test_each_gradient_alone(sample, backend):
    arguments = sample(device=backend.device)
    want = run(sample, arguments)
    for name in [name for name, value in arguments.items() if torch.is_tensor(value)]:
        leaf = arguments[name].detach().requires_grad_()
        out = sample.op(**arguments | {name: leaf})
        torch.testing.assert_close(torch.autograd.grad(out, leaf, cotangent(out))[0], want[f"d{name}"])


@each(MLP_OPS, ("base",))
def test_backward_keeps_only_the_stream_and_the_two_projections(sample, backend):
    arguments, saved = trained(sample((7,), device=backend.device)), {}

    def note(tensor):
        if tensor.dim() == 2 and tensor.shape[0] == 7:
            saved[tensor.data_ptr()] = tensor.shape[1]
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        sample.op(**arguments)
    statistics = [1] * sample.takes("eps")
    assert sorted(saved.values()) == [*statistics, 24, 40, 40]


@each(MLP_OPS, ("base",))
def test_its_matmuls_are_pytorchs_whatever_is_frozen(sample, device):
    def flops(function, names):
        arguments = sample(device=device)
        for name in names:
            arguments[name].requires_grad_()
        with FlopCounterMode(display=False) as counter:
            (out,) = call(function, arguments)
            if names:
                out.sum().backward()
        return counter.get_total_flops()

    for names in ((), ("x",), ("down_weight",), WEIGHTS, ("x", *WEIGHTS)):
        assert flops(sample.op, names) == flops(sample.oracle, names) > 0, names


@pytest.mark.parametrize("frozen", [(), WEIGHTS[:1], WEIGHTS], ids=len)
def test_a_frozen_weight_spares_its_matmul(frozen, device):
    arguments = trained(BLOCK(device=device))
    out = BLOCK.op(**arguments | {name: arguments[name].detach() for name in frozen})
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out.backward(torch.ones_like(out))
    assert sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events()) == 6 - len(frozen)


@each(MLP_OPS)
def test_a_program_that_was_exported_for_inference_still_trains(sample, backend):
    """It keeps no projections, so backward computes them again."""
    arguments = sample(device=backend.device)
    module = Wrapped(sample.op, arguments)
    program = module.through(decomposed(module, module.inputs(arguments)))
    assert_accurate(sample, arguments, run(sample, arguments, program))


def test_a_nan_stays_in_its_row(backend):
    arguments = BLOCK((9,), device=backend.device)
    arguments["x"][4, 3] = torch.nan
    found = run(BLOCK, arguments)
    for name in ("result 0", "dx"):
        assert found[name].isnan().all(1).tolist() == found[name].isnan().any(1).tolist()
        assert found[name].isnan().any(1).nonzero().flatten().tolist() == [4]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("flags", [(), ("residual",)], ids=["with a residual", "without"])
def test_a_graph_holds_the_kernels_where_no_epilogue_serves(dynamic, flags, traced_kernels):
    sample = table.Sample(BLOCK.entry, flags)
    arguments = sample(device=traced_kernels.device)
    module = Wrapped(sample.op, arguments)
    backend = AotEagerAndRecordGraphs()
    compiled = module.through(torch.compile(module, fullgraph=True, dynamic=dynamic, backend=backend))
    assert_accurate(sample, arguments, run(sample, arguments, compiled))
    (forward,) = backend.fw_graphs
    assert [node for node in forward.graph.nodes if str(node.target).startswith("normops.")] == []
