"""`fuse` on Hugging Face models, and on modules that it must leave or must notice changing."""

import copy
import functools
import importlib
import inspect
import linecache
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from tiny_models import OpCalls, assert_as_accurate, inputs_for, randomized, result_and_gradients, tiny
from torch import nn
from torch.utils.checkpoint import checkpoint

from examples.huggingface import Report, fuse, swap_norms

F32, BF16 = torch.float32, torch.bfloat16

# The ops that one forward calls.
MODELS = {
    "Qwen3ForCausalLM": dict(rms_norm=3, rms_norm_rope=4, rms_norm_mlp=2),
    "AutoencoderKL": dict(group_norm=24),
    "LlamaForCausalLM": dict(rms_norm=3, rope=4, rms_norm_mlp=2),
    "Phi3ForCausalLM": dict(rms_norm=5, rope=4, gated_mlp=2),
    "GlmForCausalLM": dict(rms_norm=3, rope=4, rms_norm_mlp=2),
    "Olmo2ForCausalLM": dict(rms_norm=9, rope=4, gated_mlp=2),
    "Gemma3ForCausalLM": dict(rms_norm=9, rms_norm_rope=4, gated_mlp=2),
    "Qwen3NextForCausalLM": dict(rms_norm=5, gated_rms_norm=1, rms_norm_rope=2, gated_mlp=2),
    "GptOssForCausalLM": dict(rms_norm=5, rope=4),
    "FluxTransformer2DModel": dict(layer_norm=6, rms_norm=6, rope=4),
    "WanTransformer3DModel": dict(layer_norm=7, rms_norm=8, rope=4),
    "UNet2DConditionModel": dict(group_norm=18, layer_norm=3),
    "AutoencoderKLWan": dict(channel_norm=72),
    "ConvNextModel": dict(channel_norm=2, layer_norm=3),
}


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def with_fused_copy(original):
    fused = copy.deepcopy(original)
    return original, fused, fuse(fused)


def assert_like(fused, original, *inputs, ops):
    with OpCalls() as calls:
        got = fused(*inputs)
    assert calls.names == ops
    torch.testing.assert_close(got, original(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.crossing(name=[*MODELS][:2])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_model(name, dtype, device):
    original, fused, report = with_fused_copy(tiny(name).to(device, dtype))
    inputs = inputs_for(name)
    with OpCalls() as calls:
        ours = result_and_gradients(fused, inputs)
    assert (calls.names, report.left) == (MODELS[name], {})
    assert_as_accurate(ours, original, inputs)
    torch.testing.assert_close(fused.state_dict(), original.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["Qwen3ForCausalLM", "Gemma3ForCausalLM", "AutoencoderKL"])
def test_float32_weights_under_autocast(name, device):
    (original, fused, _), inputs = with_fused_copy(tiny(name).to(device)), inputs_for(name)
    found = [
        result_and_gradients(model, inputs, torch.autocast(device, BF16)(model))
        for model in (fused, original)
    ]
    for got, eager, want in zip(*found, result_and_gradients(original, inputs), strict=True):
        assert got.dtype == eager.dtype and (got - want).norm() <= 2 * (eager - want).norm()


def test_the_report():
    model = tiny("Qwen3ForCausalLM", num_hidden_layers=1).model.layers[0]
    norm = "RMS norm, eps 1e-06"
    assert swap_norms(model) == 4
    assert fuse(model).swapped == {
        "self_attn": "rotary embedding",
        "self_attn.q_norm": f"{norm}, with the rotation after it",
        "self_attn.k_norm": f"{norm}, with the rotation after it",
        "post_attention_layernorm": f"{norm}, with the MLP after it",
        "mlp": "gated MLP, silu, with the residual adds around it",
    }
    assert fuse(model) == Report()


def test_the_class_and_its_library_stay_as_they_were():
    original, fused, _ = with_fused_copy(tiny("Qwen3ForCausalLM"))
    library = sys.modules[type(original).__module__]
    spaces = [vars(library), *(vars(type(module)) for module in original.modules())]
    before = [dict(space) for space in spaces]
    fuse(copy.deepcopy(original))
    assert [dict(space) for space in spaces] == before
    with OpCalls() as calls:
        original(torch.randint(50, (2, 3)))
    assert calls.count == 0 and repr(fused) == repr(original)
    for ours, theirs in zip(fused.modules(), original.modules(), strict=True):
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)


def test_plain_compile_sees_the_models_own_graph():
    (original, fused, _), graphs = with_fused_copy(tiny("Qwen3ForCausalLM", use_cache=False)), []
    for model in (original, fused):
        compiled = torch.compile(
            model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
        )
        compiled(torch.randint(50, (2, 3)))
    theirs, ours = ([node.target for node in graph.graph.nodes if "call" in node.op] for graph in graphs)
    assert ours == theirs


# The gated MLP


class MLP(nn.Module):
    def __init__(self, step=None, activation=nn.SiLU, bias=False):
        super().__init__()
        self.b, self.c, self.a = nn.Linear(16, 24, False), nn.Linear(24, 16, bias), nn.Linear(16, 24, False)
        self.act, self.step, self.factor = activation(), step or product, 1

    def forward(self, x):
        return self.c(self.step(self.act, self.a(x), self.b(x))) * self.factor


def product(act, gate, up):
    return up * act(gate)


class SparseSiLU(nn.Module):
    def forward(self, x):
        return F.silu(x) * (x >= x.topk(min(20, x.shape[-1])).values[..., -1:])


@pytest.mark.parametrize(
    ("mlp", "reason"),
    [
        (MLP(activation=SparseSiLU), "`topk`"),
        (MLP(bias=True), "its `c` has a bias"),
        (MLP(activation=nn.GELU), "neither SiLU nor GELU"),
        (MLP(lambda act, gate, up: act(gate) + up), "no op"),
        (MLP(lambda act, gate, up: act(gate.clamp(max=7)) * up), "`clamp`"),
        (MLP(lambda act, gate, up: act(gate) * (up + 1)), "no op"),
        (MLP(lambda act, gate, up: act(gate) * up.detach()), "`detach`"),
        (MLP(lambda act, gate, up: act(gate) * up * (torch.arange(up.shape[-1]) < 32)), "`arange`"),
        (
            MLP(lambda act, gate, up: torch.cat([(act(gate) * up)[..., :32, :], up[..., 32:, :]], -2)),
            "some rows",
        ),
        (MLP(lambda act, gate, up: torch.cat([(act(gate) * up)[..., :20], up[..., 20:]], -1)), "no op"),
        (MLP(lambda act, gate, up: F.dropout(act(gate) * up, 1e-9)), "random"),
    ],
)
def test_an_mlp_that_is_left(mlp, reason):
    report = fuse(mlp)
    assert not report.swapped and reason in report.left[""]


class Quantized(torch.Tensor):
    """As torchao's weights do, it takes over the linear layer's function."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is F.linear:
                return F.linear(args[0], (args[1] * 8).round() / 8)
            return function(*args, **kwargs or {})


def quantize(mlp):
    del mlp.a._parameters["weight"]
    mlp.a.weight = torch.linspace(-1, 1, 24 * 16).view(24, 16).as_subclass(Quantized)


def offload(mlp):
    from accelerate import cpu_offload

    cpu_offload(mlp.a, execution_device="cpu")


class Halved(nn.Linear):
    def forward(self, x):
        return super().forward(x) / 2


MLP_CHANGES = {
    "a hook": (lambda mlp: mlp.a.register_forward_hook(lambda *call: call[-1] * 2), "`a` has a hook"),
    "a hook before": (lambda mlp: mlp.c.register_forward_pre_hook(lambda _, x: x[0] * 2), "`c` has a hook"),
    "a backward hook": (lambda mlp: mlp.b.register_full_backward_hook(lambda *_: None), "`b` has a hook"),
    "a hook on the activation": (lambda mlp: mlp.act.register_forward_hook(lambda *call: -call[-1]), "hook"),
    "another activation": (lambda mlp: setattr(mlp, "act", nn.ReLU()), "neither"),
    "a subclass": (lambda mlp: setattr(mlp.a, "__class__", Halved), "Halved"),
    "a parametrization": (
        lambda mlp: nn.utils.parametrize.register_parametrization(mlp.a, "weight", nn.Tanh()),
        "Param",
    ),
    "quantized": (quantize, "Quantized"),
    "offloaded": (offload, "offloaded"),
    "a setting": (lambda mlp: setattr(mlp, "factor", 2), "no op"),
}


@pytest.mark.parametrize("name", MLP_CHANGES)
def test_nothing_on_a_child_of_an_mlp_is_bypassed(name):
    (original, fused, _), (change, reason) = with_fused_copy(MLP()), MLP_CHANGES[name]
    x = torch.randn(3, 16, requires_grad=True)
    assert_like(fused, original, x, ops=dict(gated_mlp=1))
    change(original), change(fused)
    assert_like(fused, original, x, ops={})
    assert reason in fuse(original).left[""]


SCALE, SEEN = 1, []


def helper(x):
    return x


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: m.c(m.act(m.a(x)) * m.b(x)) * SCALE, "`SCALE`"),
        (lambda m, x: SEEN.append(x) or m.c(m.act(m.a(x)) * m.b(x)), "`SEEN`"),
        (lambda m, x: m.c(m.act(m.a(x)) * m.b(x)) if torch.is_grad_enabled() else x, "`is_grad_enabled`"),
    ],
)
def test_an_mlp_that_depends_on_more_than_its_input(forward, reason):
    assert reason in fuse(type("Other", (MLP,), dict(forward=forward))()).left[""] and not SEEN


def test_an_mlps_replaced_helper_takes_effect(monkeypatch):
    mlp = type("Other", (MLP,), dict(forward=lambda m, x: helper(m.c(m.act(m.a(x)) * m.b(x)))))()
    (original, fused, _), x = with_fused_copy(mlp), torch.randn(3, 16)
    assert_like(fused, original, x, ops=dict(gated_mlp=1))
    monkeypatch.setitem(globals(), "helper", torch.neg)
    assert_like(fused, original, x, ops={})


@pytest.mark.parametrize("reader", ["a method", "the activation"])
def test_a_global_that_an_mlp_reads_indirectly(reader, monkeypatch):
    if reader == "a method":
        members = dict(
            forward=lambda m, x: m.scaled(m.c(m.act(m.a(x)) * m.b(x))), scaled=lambda _, x: x * SCALE
        )
        mlp = type("Other", (MLP,), members)()
    else:
        mlp = MLP()
        mlp.act = type("Scaled", (nn.Module,), dict(forward=lambda _, x: F.silu(x) * SCALE))()
    (original, fused, _), x = with_fused_copy(mlp), torch.randn(3, 16)
    assert_like(fused, original, x, ops=dict(gated_mlp=1))
    monkeypatch.setitem(globals(), "SCALE", 2)
    assert_like(fused, original, x, ops={})


def test_odd_modules_are_left_and_no_registry_hears_of_a_subclass():
    registry = []

    class Registered(nn.LayerNorm):
        def __init_subclass__(cls, *, name):
            registry.append(name)

    static = type("Static", (nn.Module,), dict(forward=staticmethod(torch.relu)))()
    scripted = torch.jit.script(nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU()))
    assert list(fuse(nn.ModuleList([Registered(8), static, scripted])).swapped) == ["0"] and not registry


def test_a_global_hook_sees_every_module():
    (original, fused, _), seen = with_fused_copy(tiny("Qwen3ForCausalLM")), []
    with nn.modules.module.register_module_forward_hook(
        lambda module, *_: seen.append(type(module).__name__)
    ):
        for model in (original, fused):
            model(torch.randint(50, (2, 3)))
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("why", ["frozen", "autocast"])
def test_an_mlps_input_may_be_overwritten_where_its_projections_allow_it(why, checkpointed, device):
    def block(mlp, x):
        h = x * 1
        with torch.autocast(device, BF16, enabled=why == "autocast"):
            h += mlp(h)
        return h.square()

    x, found = torch.randn(8, 16, device=device, requires_grad=True), []
    for mlp in with_fused_copy(MLP().to(device).requires_grad_(why != "frozen"))[:2]:
        out = checkpoint(block, mlp, x, use_reentrant=False) if checkpointed else block(mlp, x)
        found.append(torch.autograd.grad(out.sum(), [t for t in (x, mlp.a.weight) if t.requires_grad]))
    for want, got in zip(*found, strict=True):
        assert (got - want).norm() < 2**-6 * want.norm()


# Code around a norm. Each case is a file, as `fuse` reads the source.

TEMPLATE = """
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

FACTOR, SEEN = 1, []

def turned(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)

def twist(x, cos, sin):
    return {rotation}

@dataclass(frozen=True)
class Processor:
    def __call__(self, block, x, cos, sin):
        return twist(block.norm(x), cos, sin)

class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.down = nn.Linear(16, 48, False), nn.Linear(24, 16, False)

    def forward(self, x):
        up, gate = self.both(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.group, self.act = nn.RMSNorm(16), nn.GroupNorm(2, 4), nn.SiLU(inplace=True)
        self.mlp = MLP()

    def forward(self, x, cos, sin):
        {body}
"""
ROTATION = "x * cos[:, None] + turned(x) * sin[:, None]"
TWISTS = "return twist(self.norm(x), cos, sin)"


@pytest.fixture
def written(tmp_path, monkeypatch):
    def write(body, rotation=ROTATION):
        text = TEMPLATE.format(body=body.replace("\n", "\n" + " " * 8), rotation=rotation)
        (tmp_path / "some_model.py").write_text(text)
        importlib.invalidate_caches()
        linecache.clearcache()
        sys.modules.pop("some_model", None)
        return importlib.import_module("some_model")

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    sys.modules.pop("some_model", None)


def heads_and_tables(device="cpu"):
    return torch.randn(2, 4, 3, 16, device=device), *torch.randn(2, 4, 16, device=device)


BOTH, APART, SILU = dict(rms_norm_rope=1), dict(rms_norm=1, rope=1), dict(group_norm=1)
BODIES = {
    "nested": (TWISTS, BOTH),
    "by a variable": (
        "q = self.norm(x)\nother = x.view(x.size())\nout = twist(q, cos, sin)\nreturn out + other",
        BOTH,
    ),
    "from a branch": ("q = x\nif x.ndim > 1:\n    q = self.norm(q)\nq = twist(q, cos, sin)\nreturn q", BOTH),
    "read again": ("q = self.norm(x)\nout = twist(q, cos, sin)\nreturn out + q", APART),
    "updated later": ("q = self.norm(x)\nout = twist(q, cos, sin)\nq += 1\nreturn out", APART),
    "read first": ("q = self.norm(x)\nsize = q.shape[-1]\nreturn twist(q, cos, sin) * size", APART),
    "read by a closure": (
        "get = lambda: q\nq = self.norm(x)\nkept = get()\nreturn twist(q, cos, sin) + kept",
        APART,
    ),
    "its input overwritten": ("x = x * 1\nq = self.norm(x)\nx = x.add_(1)\nreturn twist(q, cos, sin)", APART),
    "overwritten by a module": (
        "x = x * 1\nq = self.norm(x)\nx = self.act(x)\nreturn twist(q, cos, sin)",
        APART,
    ),
    "overwritten in the call": ("x = x * 1\nreturn twist(self.norm(x), self.act(x)[0, :, 0], sin)", APART),
    "in another mode": ("with torch.no_grad():\n    q = self.norm(x)\nreturn twist(q, cos, sin)", APART),
    "rotated in a branch": (
        "q = self.norm(x)\nif cos is not None:\n    q = twist(q, cos, sin)\nreturn q",
        APART,
    ),
    "tables that broadcast": ("return twist(self.norm(x), cos[:1], sin[:1])", dict(rms_norm=1)),
    "float64": ("return twist(x.double(), cos, sin)", {}),
    "a norm as a table": ("return twist(x, self.norm(cos), sin)", dict(rms_norm=1)),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_norm_and_its_rotation(name, written, device):
    body, ops = BODIES[name]
    original, fused, _ = with_fused_copy(randomized(written(body).Block()).to(device))
    assert_like(fused, original, *heads_and_tables(device), ops=ops)


WHOLE, PARTS = dict(rms_norm_mlp=1), dict(rms_norm=1, gated_mlp=1)
BLOCKS = {
    "plain": ("s = x + y\nout = self.mlp(self.norm(s)) + s\nreturn out", WHOLE),
    "step by step": (
        "x = x + y\nkept = x\nx = self.norm(x)\nx = self.mlp(x)\nx = kept + x\nreturn x * y",
        WHOLE,
    ),
    "the stream is read again": ("s = x + y\nout = self.mlp(self.norm(s)) + s\nreturn out * s", PARTS),
    "the stream is updated": ("s = x + y\nout = self.mlp(self.norm(s)) + s\ns += out\nreturn out", PARTS),
    "another stream": ("s = x + y\nout = self.mlp(self.norm(s)) + x\nreturn out", PARTS),
    "a normed stream": ("s = self.norm(x + y)\nout = self.mlp(s) + s\nreturn out", PARTS),
    "a scaled branch": ("s = x + y\nout = 2 * self.mlp(self.norm(s)) + s\nreturn out", PARTS),
    "a summand that broadcasts": (
        "y = y[:1]\ns = x + y\nout = self.mlp(self.norm(s)) + s\nreturn out",
        PARTS,
    ),
    "a number": ("y = 1\ns = x + y\nout = self.mlp(self.norm(s)) + s\nreturn out", PARTS),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_an_mlp_with_its_norm_and_its_adds(name, written, device):
    body, ops = BLOCKS[name]
    original, fused, _ = with_fused_copy(written(f"y = x.cos()\n{body}").Block().to(device))
    assert_like(fused, original, *heads_and_tables(device), ops=ops)


@pytest.mark.parametrize(("part", "ops"), [("norm", PARTS), ("mlp", PARTS), ("mlp.down", dict(rms_norm=1))])
def test_a_hook_inside_such_a_block_runs(part, ops, written):
    original, fused, _ = with_fused_copy(written(f"y = x.cos()\n{BLOCKS['plain'][0]}").Block())
    for block in (original, fused):
        block.get_submodule(part).register_forward_hook(lambda module, args, out: out * 2)
    assert_like(fused, original, *heads_and_tables(), ops=ops)


@pytest.mark.parametrize(
    ("body", "fuses"),
    [
        ("return self.act(self.group(x))", True),
        ("x = self.group(x)\nreturn F.silu(x) + 1", True),
        ("h = self.group(x)\nreturn F.silu(h) + h", False),
        ("h = self.group(x)\nout = self.act(h)\nreturn h", False),
        ("return F.silu(self.group(x) + 1)", False),
        ("return F.silu(self.group(x).transpose(1, 2))", True),
    ],
)
def test_a_group_norm_and_its_silu(body, fuses, written):
    original, fused, report = with_fused_copy(randomized(written(body).Block()))
    assert ("with the SiLU" in report.swapped["group"]) == fuses
    assert_like(fused, original, *heads_and_tables(), ops=SILU)


def test_a_sequence_of_modules(device):
    layers = nn.GroupNorm(2, 4), nn.SiLU(), nn.GroupNorm(4, 4, affine=False), nn.ReLU(), nn.GroupNorm(1, 4)
    original, fused, report = with_fused_copy(randomized(nn.Sequential(*layers)).to(device))
    assert [name for name, note in report.swapped.items() if "SiLU" in note] == ["0"]
    x = torch.randn(2, 4, 5, 6, device=device)
    assert_like(fused, original, x, ops=dict(group_norm=3))
    assert_like(fused[:2], original[:2], x, ops=SILU)


@pytest.mark.parametrize("name", ["group", "ConvNeXt"])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_result_keeps_the_modules_memory_format(name, memory_format):
    norm = nn.GroupNorm(2, 8) if name == "group" else tiny("ConvNextModel").embeddings.layernorm
    (original, fused, _), x = with_fused_copy(norm), torch.randn(2, 8, 3, 5).to(memory_format=memory_format)
    assert fused(x).stride() == original(x).stride()


@pytest.mark.parametrize(
    ("rotation", "reason"),
    [
        ("x * cos[:, None] - turned(x) * sin[:, None]", "no op"),
        ("x * cos[:, None] + turned(x) * sin[:, None].flip(0)", "`flip`"),
        (f"torch.cat([({ROTATION})[..., :64], x[..., 64:]], -1)", "no op"),
        (f"torch.cat([({ROTATION})[:, :, :8], x[:, :, 8:]], 2)", "some rows"),
        ("x.shape", "no op"),
        (f"({ROTATION}).clamp(max=1e4)", "`clamp`"),
        ("x * cos[:, None] + turned(x.detach()) * sin[:, None]", "`detach`"),
        (f"x.copy_({ROTATION})", "writes"),
        (f"({ROTATION}) * FACTOR", "`FACTOR`"),
        (f"SEEN.append(1) or {ROTATION}", "`SEEN`"),
    ],
)
def test_a_rotation_that_is_left(rotation, reason, written):
    file = written("return apply_rope(x, cos, sin)", f"{rotation}\n\napply_rope = twist")
    assert reason in fuse(file.Block()).left[""] and not file.SEEN


@pytest.mark.parametrize("change", ["the function", "its helper", "a hook", "the activation", "the forward"])
def test_a_change_around_a_norm_takes_effect(change, written):
    file = written("return twist(self.norm(x), cos, sin) + self.act(self.group(x))")
    (original, fused, _), inputs = with_fused_copy(file.Block()), heads_and_tables()
    before = fused(*inputs)
    for block in (original, fused):
        if change == "a hook":
            for norm in (block.norm, block.group):
                norm.register_forward_hook(lambda module, args, out: out * 2)
        elif change == "the activation":
            block.act = nn.Tanh()
    if change == "the function":
        file.twist = lambda x, cos, sin: x
    elif change == "its helper":
        file.turned = torch.neg
    elif change == "the forward":
        file.Block.forward = lambda self, x, cos, sin: x
    assert not torch.allclose(original(*inputs), before)
    torch.testing.assert_close(fused(*inputs), original(*inputs))


@pytest.mark.parametrize("knows_itself", [False, True])
def test_a_wrapper_that_a_base_class_puts_around_forward_stays(knows_itself, written):
    class Base:
        def __init_subclass__(cls):
            inner = cls.forward

            def doubles(self, *args):
                return 2 * inner(self, *args)

            def doubles_if_outermost(self, *args):
                return (2 if type(self).forward is doubles_if_outermost else 1) * inner(self, *args)

            cls.forward = functools.wraps(inner)(doubles_if_outermost if knows_itself else doubles)

    block = type("Wrapped", (Base, written(TWISTS).Block), {})()
    original, fused, _ = with_fused_copy(block)
    assert_like(fused, original, *heads_and_tables(), ops=BOTH)


def test_a_frozen_processor(written):
    file = written("return self.processor(self, x, cos, sin)")
    block = file.Block()
    block.processor = file.Processor()
    original, fused, _ = with_fused_copy(block)
    assert_like(fused, original, *heads_and_tables(), ops=BOTH)


def test_source_that_has_changed_since_its_import_is_not_used(written):
    block = written("return self.act(self.group(x))").Block()
    written("return self.act(self.group(x)) * 2")
    assert "has changed" in fuse(block).left[""]


def test_a_pickled_model_runs_the_code_of_the_library_that_loads_it(written):
    (_, fused, _), inputs = with_fused_copy(written(TWISTS).Block()), heads_and_tables()
    saved = pickle.dumps(fused)
    assert_like(pickle.loads(saved), fused, *inputs, ops=BOTH)
    for body, rotation in ((f"{TWISTS} * 2", ROTATION), (TWISTS, "x * cos[:, None]")):
        upgraded = written(body, rotation).Block()
        assert_like(pickle.loads(saved), upgraded, *inputs, ops=dict(rms_norm=1))
