"""Schemas, fakes and autograd registrations, and the private PyTorch APIs that they rest on."""

import re
from pathlib import Path

import pytest
import table
import torch
from compare import Wrapped, call, map_floats, resolve, run, trained
from expecttest import assert_expected_inline
from snapshot import assert_snapshot
from table import OPS, PRIVATE_FORWARDS, each, each_rich, forms, one_per_private_op
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from torchnorm_ops import internals

ops = torch.ops.normops


def test_public_schemas():
    """Released schemas can only gain keyword arguments with defaults."""
    assert_snapshot(
        "public_schemas.txt", "".join(f"{entry.op.default._schema}\n" for entry in (*OPS, table.APPEND))
    )


def test_private_forward_schemas():
    """Saved programs name these, so they can only gain trailing arguments with defaults."""
    schemas = [getattr(ops, name).default._schema for name in PRIVATE_FORWARDS]
    assert_snapshot("private_schemas.txt", "".join(f"{schema}\n" for schema in schemas))


def test_the_package_exports_only_its_version():
    import torchnorm_ops

    assert torchnorm_ops.__all__ == ["__version__"]


def awkward(sample, device):
    """A transposed 16-bit first input with float32 parameters: where a fake is most likely to differ."""
    arguments = resolve(sample((15,), dtype=torch.bfloat16, device=device))
    return map_floats(lambda t: t.float() if t.dim() == 1 else t.mT.contiguous().mT, arguments)


@pytest.mark.crossing
@each_rich()
def test_opcheck_public(sample, device):
    arguments = trained(awkward(sample, device), sample.differentiable)
    torch.library.opcheck(sample.op.default, (), arguments)


class PrivateCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "normops":
            self.calls.append((function, args))
        return function(*args, **kwargs or {})


def test_an_entry_stands_for_each_private_op():
    of_an_append = "_place_tokens"
    assert sorted([of_an_append, *(entry.private_op for entry in one_per_private_op())]) == PRIVATE_FORWARDS
    for entry in one_per_private_op():
        sample = table.Sample(entry, entry.rich)
        with PrivateCalls() as recorder:
            call(sample.op, sample())
        its_norm = ["normops::_dropout_add_norm"] if entry.name == "rms_norm_mlp" else []
        assert [op.name() for op, _ in recorder.calls] == [*its_norm, f"normops::{entry.private_op}"]


@pytest.mark.crossing
@each(forms())
def test_opcheck_private(sample, device):
    with PrivateCalls() as recorder:
        run(sample, awkward(sample, device))
    assert recorder.calls
    for op, args in recorder.calls:
        forward = not op.name().endswith("_backward")
        args = [
            a.detach().requires_grad_(forward and a.requires_grad) if torch.is_tensor(a) else a for a in args
        ]
        torch.library.opcheck(op, args)


@each()
def test_meta_and_fake_tensors(sample):
    def described(found):
        return {name: value if value is None else (value.shape, value.dtype) for name, value in found.items()}

    arguments, ones = resolve(sample(dtype=torch.float16)), lambda result, _: torch.ones_like(result)
    want = described(run(sample, arguments))
    on_meta = {
        name: value.to("meta") if torch.is_tensor(value) else value for name, value in arguments.items()
    }
    assert described(run(sample, on_meta, cotangent=ones)) == want
    with FakeTensorMode() as mode:
        fakes = {name: mode.from_tensor(v) if torch.is_tensor(v) else v for name, v in arguments.items()}
        assert described(run(sample, fakes, cotangent=ones)) == want


@each()
def test_inference_mode(sample, device):
    want = call(sample.op, sample(device=device))
    with torch.inference_mode():
        torch.testing.assert_close(call(sample.op, sample(device=device)), want, rtol=0, atol=0)


@each_rich()
def test_fx_tracing_keeps_the_public_op(sample):
    arguments = sample()
    module = Wrapped(sample.op, arguments)
    graph = torch.fx.Graph()
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    proxies = [torch.fx.Proxy(graph.placeholder(name), tracer) for name in module.names]
    graph.output(module(*proxies)[0].node)
    assert len(graph.find_nodes(op="call_function", target=sample.op)) == 1
    got = torch.fx.GraphModule(module, graph)(*module.inputs(arguments))
    torch.testing.assert_close(got if isinstance(got, tuple) else (got,), call(sample.op, arguments))


def test_symbolic_trace_of_a_module():
    class Block(torch.nn.Module):
        def forward(self, x, u):
            return ops.layer_norm_mul_dropout(x, u, None, None, 1e-5, 0.1, self.training)

    assert_expected_inline(
        "\n".join(
            line.partition(";")[0] for line in torch.fx.symbolic_trace(Block()).code.strip().splitlines()
        ),
        """\
def forward(self, x, u):
    layer_norm_mul_dropout = torch.ops.normops.layer_norm_mul_dropout(x, u, None, None, 1e-05, 0.1, True)
    return layer_norm_mul_dropout""",
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_torchscript_does_not_merge_two_calls():
    @torch.jit._script.script  # torch 2.16 has dropped the public name
    def twice(x):
        first = torch.ops.normops.layer_norm_mul_dropout(x, x, None, None, 1e-5, 0.5, True)
        return first, torch.ops.normops.layer_norm_mul_dropout(x, x, None, None, 1e-5, 0.5, True)

    for _ in range(4):  # it optimizes after a few runs
        assert not torch.equal(*twice(torch.randn(4, 64)))


class TestInternals:
    """The rest are exercised by every test of the feature that they serve."""

    def test_is_plain_eager(self):
        x = torch.ones(2)
        assert internals.is_plain_eager([x, None, torch.nn.Parameter(x)])
        assert internals.is_plain_eager([x.as_subclass(type("Subclass", (torch.Tensor,), {}))])
        assert not internals.is_plain_eager([FakeTensorMode().from_tensor(x)])
        with PrivateCalls():
            assert not internals.is_plain_eager([x])
        assert not torch.vmap(lambda row: row * internals.is_plain_eager([x]))(x).any()

    def test_lazy_and_storageless_tensors_are_not_plain(self):
        x, seen = torch.ones(2, requires_grad=True), []
        assert not internals.is_plain_eager([x._neg_view()])
        assert not internals.is_plain_eager([torch._efficientzerotensor(4)[1:]])
        assert not internals.is_plain_eager([torch._efficientzerotensor(2**40)[-1:]])
        x.register_hook(lambda grad: seen.append(internals.is_plain_eager([grad])))
        torch.autograd.grad(x * 2, x, torch.eye(2), is_grads_batched=True)
        assert seen == [False]

    @torch.no_grad()
    def test_only_a_tensor_in_real_memory_is_untracked(self, device):
        """A quick view of a lazy device's tensor, such as XLA's, crashes."""
        assert internals.is_untracked(torch.ones(2, device=device))
        assert not internals.is_untracked(torch.ones(2, device="meta"))

    @pytest.mark.parametrize("offset", [0, 3])
    def test_is_freed(self, offset, device):
        x, seen = torch.ones(5, device=device)[offset:], []
        others = (x, x[:0].clone(), x.to("meta"), x.to_sparse(), torch._efficientzerotensor(4))
        assert not any(map(internals.is_freed, (*others, FakeTensorMode().from_tensor(x))))
        x.untyped_storage().resize_(0)
        assert internals.is_freed(x)
        assert not internals.is_plain_eager([x])
        torch.vmap(lambda row: seen.append(internals.is_freed(row)) or torch.ones(()))(x)
        assert seen == [True]

    @pytest.mark.cuda
    @pytest.mark.parametrize("shape", [(3,), (0,), (2, 3), (0, 3), (2, 0, 3), (2, 1, 4, 5)], ids=str)
    def test_empty_on_current_gpu(self, shape):
        got = internals.empty_on_current_gpu(torch.Size(shape), torch.float16)
        want = torch.empty(shape, dtype=torch.float16, device="cuda")
        assert (got.shape, got.stride(), got.dtype, got.device) == (
            shape,
            want.stride(),
            want.dtype,
            want.device,
        )

    def test_name_function(self):
        with torch.autograd.profiler.profile() as profile:
            y = ops.rms_norm(torch.ones(2, requires_grad=True))
        assert "Norm" in [event.name for event in profile.function_events]
        assert y.grad_fn.name() == type(y.grad_fn).__name__ == "NormBackward"
        assert ".NormBackward object" in repr(y.grad_fn)

    def test_is_traced_and_is_vmapped(self):
        x, seen = torch.ones(2), []
        assert not internals.is_traced(x)
        assert internals.is_traced(FakeTensorMode().from_tensor(x))
        torch.vmap(torch.func.grad(lambda row: seen.extend(map(internals.is_vmapped, (row, x))) or row))(x)
        assert seen == [True, False]

    def test_forward_ad_active(self):
        assert not internals.forward_ad_active()
        with torch.autograd.forward_ad.dual_level():
            assert internals.forward_ad_active()

    def test_a_traced_node_its_budget_and_its_mark(self):
        def function(x):
            node = internals.traced_node(y := x.sin())
            assert internals.least_memory_budget(node.graph) == 1
            internals.never_recompute(node)
            return y.cos()

        marks = {
            node.name: node.meta.get("recompute") for node in make_fx(function)(torch.ones(2)).graph.nodes
        }
        assert (marks["sin"].name, marks["cos"]) == ("MUST_SAVE", None)
        assert internals.traced_node(torch.ones(2)) is None

    def test_nest_like_keeps_a_jagged_structure(self):
        offsets, lengths, values = torch.tensor([0, 2, 5]), torch.tensor([1, 3]), torch.ones(3, 5, 2)
        like = torch.nested.nested_tensor_from_jagged(torch.ones(3, 5, 4), offsets, lengths, jagged_dim=2)
        got = internals.nest_like(like, values)
        assert internals.ragged_dim(got) == 2
        assert got.shape == (*like.shape[:-1], 2)
        assert [part.shape[1] for part in got.unbind()] == [1, 3]
        assert got.values().data_ptr() == values.data_ptr()

    def test_pytorchs_own_functions_keep_their_jagged_overrides(self):
        x = torch.nested.nested_tensor_from_jagged(torch.randn(5, 2, 4), torch.tensor([0, 2, 5]))
        assert x.flatten(2).values().shape == (5, 8)
        torch.testing.assert_close(
            ops.rms_norm(x, eps=0.5).values(), torch.nn.functional.rms_norm(x, (4,), eps=0.5).values()
        )

    def test_the_compilers_state_is_off_outside_it(self):
        assert not internals.building_aot_package()
        assert not internals.is_tracing()

    def test_no_other_module_uses_them(self):
        package = Path(internals.__file__).parent
        users = [
            path.name for path in package.rglob("*.py") if re.search(r"torch\._[a-zA-Z]", path.read_text())
        ]
        assert users == ["internals.py"]
