"""Swapping the norms of Hugging Face models, and of modules made to fool the probes."""

import copy
import functools
import importlib
import inspect
import io
import pickle
import random
import runpy
import sys
from types import MethodType, SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from programs import python
from tiny_models import (
    MODELS,
    OpCalls,
    assert_as_accurate,
    error,
    fused,
    inputs_for,
    randomized,
    result_and_gradients,
    tiny,
)
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.utils.checkpoint import checkpoint

from examples import huggingface, modules
from examples.huggingface import backward, probe, swap_and_report, swap_norms

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
WIDTH = 32


def with_swapped_copy(original, norms=1):
    swapped = copy.deepcopy(original)
    assert swap_norms(swapped) == norms
    return original, swapped


# Whole models


@pytest.mark.crossing(name=[*MODELS][:1])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_every_norm_of_a_model_is_swapped(name, dtype, device):
    original, inputs = tiny(name).to(device, dtype), inputs_for(name)
    swapped = copy.deepcopy(original)
    parameters, report = list(swapped.parameters()), swap_and_report(swapped)
    assert (len(report.swapped), report.left) == (MODELS[name][1], {})
    assert list(map(id, swapped.parameters())) == list(map(id, parameters))
    torch.testing.assert_close(swapped.state_dict(), original.state_dict(), rtol=0, atol=0)

    norm_calls = []
    for norm in report.swapped:
        swapped.get_submodule(norm).register_forward_hook(lambda *_: norm_calls.append(1))
    with OpCalls() as op_calls:
        ours = result_and_gradients(swapped, inputs)
    assert op_calls.count == len(norm_calls) > 0

    assert_as_accurate(ours, original, inputs)


# Real norms, one at a time


def their(path, *args, **kwargs):
    """Builds a norm of transformers, named as `family.Class`, or one of diffusers."""
    family, _, name = path.rpartition(".")
    source = f"transformers.models.{family}.modeling_{family}" if family else "diffusers.models.normalization"
    return lambda: randomized(getattr(importlib.import_module(source), name)(*args, **kwargs))


NORMS = {
    "Llama": their("llama.LlamaRMSNorm", WIDTH),
    "OLMo 2": their("olmo2.Olmo2RMSNorm", WIDTH),
    "gpt-oss": their("gpt_oss.GptOssRMSNorm", WIDTH),
    "Gemma": their("gemma.GemmaRMSNorm", WIDTH),
    "Qwen3-Next": their("qwen3_next.Qwen3NextRMSNorm", WIDTH),
    "T5": their("t5.T5LayerNorm", WIDTH),
    "Zamba2": their("zamba2.Zamba2RMSNormGated", WIDTH, group_size=8),
    "Nemotron": their("nemotron.NemotronLayerNorm1P", WIDTH),
    "OLMo": their("olmo.OlmoLayerNorm", WIDTH),
    "RMS with a bias": their("RMSNorm", WIDTH, 1e-6, bias=True),
    "RMS without a weight": their("RMSNorm", WIDTH, 1e-6, elementwise_affine=False),
    "nn.LayerNorm": lambda: randomized(nn.LayerNorm(WIDTH, eps=1e-12)),
    "nn.RMSNorm": lambda: randomized(nn.RMSNorm(WIDTH)),
    "two dimensions": lambda: randomized(nn.LayerNorm((8, WIDTH), bias=False)),
    "two dimensions without a weight": lambda: nn.LayerNorm((8, WIDTH), elementwise_affine=False),
}


@pytest.mark.parametrize("name", ["Llama", "OLMo 2", "gpt-oss", "Gemma", "Qwen3-Next", "T5", "Zamba2"])
def test_rounding_and_dtype_are_the_originals_even_after_a_cast(name, device):
    """The wrong order of rounding changes a quarter of the values."""
    for x_dtype, weight_dtype in [(BF16, BF16), (F16, F16), (BF16, F32), (F32, F16), (F32, BF16)]:
        original, swapped = (norm.to(device, weight_dtype) for norm in with_swapped_copy(NORMS[name]()))
        x = torch.randn(8, 8, WIDTH, device=device, dtype=x_dtype)
        got, want = fused(swapped, x), original(x)
        assert got.dtype == want.dtype
        assert (~torch.isclose(got, want, rtol=1e-5, atol=0)).float().mean() < 0.01


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_holds_on_small_rows_and_under_autocast(name, device):
    original, swapped = (norm.to(device) for norm in with_swapped_copy(NORMS[name]()))
    x = torch.randn(4, 8, WIDTH, device=device)
    for scale in (1, 1e-3, 1e-6):
        assert error(fused(swapped, x * scale), original(x * scale)) < 1e-6
    with torch.autocast(device, BF16):
        for dtype in (F32, BF16):
            assert error(fused(swapped, x.to(dtype)), original(x.to(dtype))) < 2**-7


@pytest.mark.parametrize(
    ("build", "formula"),
    [
        (NORMS["Zamba2"], "RMS norm, eps 1e-06, groups of 8, silu gate before it"),
        (their("qwen3_next.Qwen3NextRMSNormGated", WIDTH), "RMS norm, eps 1e-06, silu gate after it"),
        (their("kimi_linear.KimiLinearRMSNormGated", WIDTH), "RMS norm, eps 1e-06, sigmoid gate after it"),
    ],
    ids=["Zamba2", "Qwen3-Next", "Kimi Linear"],
)
def test_a_gate_goes_by_position_or_by_name(build, formula, device):
    original = build().to(device)
    swapped, (x, gate) = copy.deepcopy(original), torch.randn(2, 6, WIDTH, device=device)
    assert swap_and_report(swapped).swapped == {"": formula}
    assert error(fused(swapped, x, gate), original(x, gate)) < 1e-6
    assert error(fused(swapped, gate=gate, hidden_states=x), original(x, gate)) < 1e-6
    assert error(fused(swapped, x.bfloat16(), gate=gate), original(x.bfloat16(), gate)) < 2**-7
    assert torch.equal(fused(swapped, x, gate[0], calls=0), original(x, gate[0]))  # the op does not broadcast
    with pytest.raises(TypeError, match="hidden_states"):
        swapped(gate=gate)


# Modules made to fool the probes


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def module_of(forward, parameters=("weight",), **attributes):
    """With parameters of one, which hide whether and how they are applied."""
    module = type("SomeNorm", (nn.Module,), {"forward": forward})()
    for name in parameters:
        module.register_parameter(name, nn.Parameter(torch.ones(WIDTH)))
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


@pytest.mark.parametrize(
    ("module", "formula"),
    [
        (module_of(lambda m, x: rms(x, 3e-7) * m.weight, eps=1e-5), "RMS norm, eps 3e-07"),
        (module_of(lambda m, x: rms(x, 1e-20) * m.weight), "RMS norm, eps 1e-20"),
        (module_of(lambda m, x: rms(x, 0) * m.weight), "RMS norm, eps 0"),
        (module_of(lambda m, x: rms(x) * (m.g + 0.5), ["g"]), "RMS norm, eps 1e-06, weight offset 0.5"),
        (module_of(lambda m, x: F.layer_norm(x, [WIDTH], m.b, m.a), ["a", "b"]), "layer norm, eps 1e-05"),
        (module_of(lambda m, x: F.layer_norm(x, m.sizes), [], sizes=[WIDTH]), "layer norm, eps 1e-05"),
        (module_of(lambda m, x: F.layer_norm(x, [WIDTH]) + m.weight), "layer norm, eps 1e-05"),
        (
            module_of(lambda m, x: rms(x.unflatten(-1, (2, -1))).flatten(-2) * m.weight),
            "RMS norm, eps 1e-06, groups of 16",
        ),
        (module_of(lambda m, x: F.normalize(x, dim=-1, eps=0) * x.shape[-1] ** 0.5, []), "RMS norm, eps 0"),
    ],
)
def test_constants_and_roles_are_measured(module, formula):
    original, x = copy.deepcopy(module), torch.randn(3, WIDTH) * 1e-3
    assert swap_and_report(module).swapped == {"": formula}
    module.load_state_dict(randomized(original).state_dict())
    assert error(fused(module, x), original(x)) < 1e-6


class ClampedLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x).clamp(-65504, 65504)


def channels_first(x):
    return rms(x.movedim(1, -1)).movedim(-1, 1)


def parametrized():
    return parametrize.register_parametrization(nn.LayerNorm(WIDTH), "weight", nn.Softplus())


def patched():
    norm = nn.LayerNorm(WIDTH)
    norm.forward = torch.tanh
    return norm


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scale, unused, x):
        ctx.scale = scale
        return x.clone()

    @staticmethod
    def backward(ctx, dout):
        return None, None, dout.mul_(ctx.scale)


def hooked(x):
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


def only_on_a_gpu(module, x):
    raise ValueError("Pointer argument cannot be accessed from Triton")


# Each with a part of the reason that is given.
IMPOSTORS = {
    "eps outside the root": (
        module_of(lambda m, x: x / (rms(x, 0).reciprocal() * x + 1e-6) * m.weight),
        "very small",
    ),
    "eps as a floor": (module_of(lambda m, x: F.normalize(x, dim=-1) * WIDTH**0.5 * m.weight), "very small"),
    "clamped result": (ClampedLayerNorm(WIDTH), "very large"),
    "clamped input": (module_of(lambda m, x: rms(x.clamp(max=1e4)) * m.weight), "very large"),
    "clamped gate": (module_of(lambda m, x, z: rms(x) * m.weight * F.silu(z.clamp(max=10))), "very large"),
    "unbiased variance": (
        module_of(lambda m, x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(), []),
        "no op",
    ),
    "L2": (module_of(lambda m, x: F.normalize(x, dim=-1), []), "no op"),
    "weight first": (module_of(lambda m, x: rms(x * m.weight)), "no op"),
    "weight squared": (module_of(lambda m, x: rms(x) * m.weight**2), "no op"),
    "weight unused": (module_of(lambda m, x: rms(x) * m.weight.abs().sign()), "no op"),
    "GELU gate": (module_of(lambda m, x, z: rms(x) * m.weight * F.gelu(z)), "no op"),
    "residual": (module_of(lambda m, x, z=None: rms(x if z is None else x + z) * m.weight), "no op"),
    "flag": (module_of(lambda m, x, flip=False: rms(-x if flip else x), []), "its arguments"),
    "pair": (module_of(lambda m, x: (rms(x), x), []), "not a tensor"),
    "detached scale": (module_of(lambda m, x: x * (rms(x) / x).detach() * m.weight), "gradients"),
    "detached weight": (module_of(lambda m, x: rms(x) * m.weight.detach()), "gradients"),
    "detached result": (module_of(lambda m, x: rms(x).detach(), []), "gradients"),
    "no_grad scale": (module_of(lambda m, x: x * torch.no_grad(lambda: rms(x) / x)(), []), "gradients"),
    "its own backward": (
        module_of(lambda m, x: ScaledGradient.apply(2, x.detach(), rms(x)), []),
        "gradients",
    ),
    "a hook on a gradient": (module_of(lambda m, x: hooked(rms(x)), []), "hooks its gradients"),
    "only on a GPU": (
        module_of(only_on_a_gpu),
        "cpu input of shape [2, 3, 32], it raises ValueError: Pointer",
    ),
    "sharded": (module_of(lambda m, x: rms(x) * m.w, [], w=nn.Parameter(torch.ones(0))), "sharded"),
    "reads its dictionary": (
        module_of(lambda m, x: rms(x, vars(m).get("eps", 0)), [], eps=0.1),
        "`__dict__`",
    ),
    "a config on its class": (
        type("Norm", (nn.Module,), dict(config={"eps": 0.1}, forward=lambda m, x: rms(x, **m.config)))(),
        "`config`",
    ),
    "in place": (module_of(lambda m, x: x.copy_(rms(x)), []), "writes to its input"),
    "training mode": (module_of(lambda m, x: F.dropout(rms(x), 0.1, m.training), []).eval(), "`training`"),
    "rare noise": (module_of(lambda m, x: rms(x) * (torch.rand(()) > 1e-9), []), "random"),
    "Python's noise": (module_of(lambda m, x: rms(x) * (random.random() > 1e-9), []), "random"),
    "keeps its input": (module_of(lambda m, x: setattr(m, "last", x) or rms(x), []), "`last`"),
    "a tensor aside": (module_of(lambda m, x: rms(x) * getattr(m, "s", 1), [], s=torch.ones(())), "`s`"),
    "by rank": (module_of(lambda m, x: channels_first(x) if x.ndim == 4 else rms(x), []), "input's shape"),
    "by size": (
        module_of(lambda m, x: channels_first(x) if x.shape[1] == m.size else rms(x), [], size=96),
        "shape",
    ),
    "by position": (
        module_of(lambda m, x: torch.cat([rms(x)[..., :64, :], x[..., 64:, :]], -2), []),
        "some rows",
    ),
    "by width": (module_of(lambda m, x: rms(x) * (x.shape[-1] / 24), []), "input's shape"),
    "channels first": (module_of(lambda m, x: channels_first(x), []), "another dimension"),
    "one group": (nn.GroupNorm(1, WIDTH), "another dimension"),
    "one group without a weight": (nn.GroupNorm(1, WIDTH, affine=False), "another dimension"),
    "batch norm": (nn.BatchNorm1d(WIDTH).eval(), "`training`"),
    "lazy": (nn.LazyBatchNorm1d(), "no shape yet"),
    "a weight for each head": (
        module_of(lambda m, x: rms(x) * m.w, [], w=nn.Parameter(torch.ones(2, 8))),
        "parameters",
    ),
    "with a child": (module_of(lambda m, x: m.act(rms(x) * m.weight), act=nn.Identity()), "other modules"),
    "parametrized": (parametrized(), "parametrized"),
    "pruned": (prune.identity(nn.LayerNorm(WIDTH), "weight"), "`weight`"),
    "patched": (patched(), "replaced by torch."),
}


@pytest.mark.parametrize("name", IMPOSTORS)
def test_an_impostor_is_left_with_a_reason(name):
    module, reason = IMPOSTORS[name]
    kind, attributes = type(module), set(vars(module))
    report = swap_and_report(nn.Sequential(module))
    assert not report.swapped and reason in report.left["0"]
    assert (type(module), set(vars(module))) == (kind, attributes)


def test_the_count_is_returned_and_what_was_left_is_logged(caplog):
    others = nn.Linear(8, 8), nn.GELU(), nn.Softmax(-1), nn.Identity(), nn.PReLU(), modules.LayerNorm(8)
    count = swap_norms(nn.Sequential(nn.GroupNorm(2, 8), nn.GroupNorm(4, 8), nn.LayerNorm(8), *others))
    assert type(count) is int and count == 1
    assert caplog.messages == [
        "swap_norms left 2, such as '0': it works along another dimension than the last"
    ]


def test_a_call_that_no_probe_covered_runs_the_original(device):
    original, swapped = with_swapped_copy(randomized(nn.LayerNorm(WIDTH, device=device)))
    x = torch.randn(3, WIDTH, device=device)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        swapped(x[:, :5])
    assert torch.equal(fused(swapped.double(), x.double(), calls=0), original.double()(x.double()))
    swapped.float().eps = original.float().eps = 0.5
    assert torch.equal(fused(swapped, x, calls=0), original(x))
    assert swapped.to("meta")(x.to("meta")).shape == x.shape


def test_a_formula_that_changes_with_the_precision_is_fused_only_where_it_holds():
    def forward(module, x):
        out = rms(x.float(), eps=1e-3 if x.dtype == F16 else 1e-6)
        return out if torch.is_autocast_enabled("cpu") else out.to(x.dtype)

    (original, swapped), x = with_swapped_copy(module_of(forward, [])), torch.randn(3, WIDTH) * 1e-2
    assert torch.equal(fused(swapped, x.half(), calls=0), original(x.half()))
    assert fused(swapped, x.bfloat16()).dtype == BF16
    with torch.autocast("cpu"):
        assert fused(swapped, x.bfloat16()).dtype == F32


def test_the_probes_gradients_are_the_engines():
    x, weight = leaves = [torch.randn(3, 8, requires_grad=True), torch.randn(4, requires_grad=True)]
    left, right = x.double().chunk(2, -1)
    out = torch.ops.normops.rms_norm(left.float(), weight) * weight
    out = out + ScaledGradient.apply(3, x.detach(), rms(right)).float() + F.layer_norm(right, [4]).float()
    dout = torch.randn(3, 4)
    torch.testing.assert_close(
        backward.gradients(out, leaves, dout), torch.autograd.grad(out, leaves, dout.clone())
    )


# Changes after the swap


def with_defaults():
    """A new class for each test, which may change it."""

    class Norm(nn.Module):
        eps, floor = 1e-6, 0.0

        def normalize(self, x):
            return rms(x, self.eps + type(self).floor)

        def forward(self, x):
            return self.normalize(x) * getattr(self, "scale", 1) * self.weight

    norm = Norm()
    norm.weight = nn.Parameter(torch.randn(WIDTH))
    return norm


CHANGES = {
    "eps": lambda norm, kind: setattr(norm, "eps", 0.5),
    "eps as a tensor": lambda norm, kind: setattr(norm, "eps", torch.full([WIDTH], 0.5)),
    "the class's eps": lambda norm, kind: setattr(kind, "eps", 0.5),
    "read from the class": lambda norm, kind: setattr(kind, "floor", 0.5),
    "a new attribute": lambda norm, kind: setattr(norm, "scale", 2),
    "a helper": lambda norm, kind: setattr(norm, "normalize", torch.tanh),
    "the class's helper": lambda norm, kind: setattr(kind, "normalize", lambda _, x: x.tanh()),
    "the class's forward": lambda norm, kind: setattr(kind, "forward", lambda _, x: x.tanh()),
    "a weight that broadcasts": lambda norm, kind: setattr(norm, "weight", nn.Parameter(torch.ones(1))),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_swap_takes_effect(name):
    (original, swapped), x = with_swapped_copy(with_defaults()), torch.randn(3, WIDTH)
    before = fused(swapped, x)
    for norm in (original, swapped):
        CHANGES[name](norm, type(original))
    assert not torch.allclose(original(x), before)
    assert torch.equal(swapped(x), original(x))
    assert torch.equal(copy.deepcopy(swapped)(x), original(x))


EPS, CONFIG, OPTIONS = 1e-6, SimpleNamespace(eps=1e-6, shape=(WIDTH,)), {}


def with_global_eps(x):
    return rms(x, EPS)


class ReadsOutside(nn.Module):
    """It pickles, and `CONFIG.unpicklable` would not."""

    @property
    def eps(self):
        return CONFIG.eps

    @torch.enable_grad()
    def forward(self, x):
        return OPTIONS.get("scale", 1) * rms(x, self.eps) if CONFIG.unpicklable else x


class Inherits(ReadsOutside):
    def forward(self, x):
        return super().forward(x)


CONFIG.unpicklable = lambda: None
OUTSIDE = {
    "a global": (lambda: module_of(lambda m, x: rms(x, EPS), []), globals(), "EPS", 0.5),
    "a helper's global": (lambda: module_of(lambda m, x: with_global_eps(x), []), globals(), "EPS", 0.5),
    "a global helper": (ReadsOutside, globals(), "rms", lambda x, eps: x * 2),
    "a config's attribute": (ReadsOutside, vars(CONFIG), "eps", 0.5),
    "the config": (ReadsOutside, globals(), "CONFIG", SimpleNamespace(eps=0.5, unpicklable=True)),
    "a new key": (ReadsOutside, OPTIONS, "scale", 2),
    "through the base class": (Inherits, vars(CONFIG), "eps", 0.5),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_a_change_outside_the_module_takes_effect(name, monkeypatch):
    build, *change = OUTSIDE[name]
    (original, swapped), x = with_swapped_copy(build()), torch.randn(3, WIDTH)
    clone = pickle.loads(pickle.dumps(swapped)) if isinstance(build, type) else copy.deepcopy(swapped)
    before = fused(swapped, x)
    assert torch.equal(fused(clone, x), before)
    monkeypatch.setitem(*change)
    assert not torch.allclose(original(x), before)
    assert torch.equal(swapped(x), original(x)) and torch.equal(clone(x), original(x))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("def helper(x): return rms(x, 1e-6)", "def helper(x): return rms(x, 0.5)"),
        ("def helper(x, eps=1e-6): return rms(x, eps)", "def helper(x, eps=0.5): return rms(x, eps)"),
        ("def helper(x, *, eps=1e-6): return rms(x, eps)", "def helper(x, *, eps=0.5): return rms(x, eps)"),
        ("helper = partial(rms, eps=1e-6)", "helper = partial(rms, eps=0.5)"),
    ],
    ids=["its body", "a default", "a keyword's default", "a partial"],
)
def test_a_helper_that_is_defined_again_as_in_a_notebook(before, after):
    notebook, x = dict(rms=rms, partial=functools.partial), torch.randn(3, WIDTH)
    exec(f"{before}\ndef forward(self, x): return helper(x)", notebook)
    _, swapped = with_swapped_copy(module_of(notebook["forward"], []))
    fused(swapped, x)
    exec(after, notebook)
    assert torch.equal(swapped(x), rms(x, 0.5))


def test_a_changed_closure_variable_takes_effect():
    eps, x = 1e-6, torch.randn(3, WIDTH)
    _, swapped = with_swapped_copy(module_of(lambda m, x: rms(x, eps), []))
    fused(swapped, x)
    eps = 0.5
    assert torch.equal(swapped(x), rms(x, 0.5))


def test_an_attribute_is_not_taken_for_the_global_of_that_name(monkeypatch):
    monkeypatch.setitem(globals(), "weight", torch.ones(WIDTH))
    assert swap_norms(module_of(lambda m, x: rms(x) * m.weight)) == 1


def test_a_norm_that_reads_a_tensor_from_outside_is_left():
    eps, other = torch.tensor(1e-6), nn.LayerNorm(WIDTH)
    for forward in (lambda m, x: rms(x, eps), lambda m, x: rms(x) * other.weight, lambda m, x: other(x)):
        assert "a tensor from outside" in swap_and_report(module_of(forward, [])).left[""]


@pytest.mark.parametrize("build", [with_defaults, NORMS["nn.LayerNorm"], NORMS["Gemma"]])
def test_a_change_also_reaches_a_compiled_norm(build):
    (original, swapped), x = with_swapped_copy(build()), torch.randn(3, WIDTH)
    compiled = torch.compile(swapped, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), original(x))
    original.eps = swapped.eps = 0.5
    torch.testing.assert_close(compiled(x), original(x))


# What survives


@pytest.mark.parametrize("name", ["Gemma", "nn.LayerNorm"])
def test_the_class_keeps_its_names_and_its_signature(name):
    def identity(norm):
        kind = type(norm)
        names = kind.__name__, kind.__qualname__, kind.__module__, kind.__doc__
        return *names, repr(norm), inspect.signature(norm.forward)

    (original, swapped), x = with_swapped_copy(NORMS[name]()), torch.randn(3, WIDTH)
    for norm in (swapped, copy.copy(swapped), copy.deepcopy(swapped), pickle.loads(pickle.dumps(swapped))):
        assert identity(norm) == identity(original)
        torch.testing.assert_close(fused(norm, x), original(x))
    assert torch.equal(type(swapped)(WIDTH)(x), type(original)(WIDTH)(x))


@pytest.mark.parametrize("name", ["nn.LayerNorm", "nn.RMSNorm", "Gemma"])
@pytest.mark.parametrize("tool", ["script", "trace", "fx"])
def test_torchscript_and_fx_record_the_modules_own_code(tool, name):
    (original, swapped), x = with_swapped_copy(nn.Sequential(NORMS[name]())), torch.randn(3, WIDTH)
    tools = dict(script=torch.jit.script, trace=lambda m: torch.jit.trace(m, x), fx=torch.fx.symbolic_trace)
    recorded = tools[tool](swapped)
    assert "normops" not in str(recorded.graph if tool == "fx" else recorded.inlined_graph)
    torch.testing.assert_close(recorded(x), original(x))
    fused(swapped, x)


def test_the_legacy_onnx_exporter():
    import onnxruntime

    (original, swapped), x = with_swapped_copy(NORMS["nn.LayerNorm"]()), torch.randn(3, WIDTH)
    torch.onnx.export(swapped, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False)
    (got,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), original(x))


def test_per_sample_gradients():
    norms, x = with_swapped_copy(NORMS["nn.LayerNorm"]()), torch.randn(3, 5, WIDTH)
    for norm in norms:
        call_for_per_sample_grads(norm)(x).square().sum().backward()
    torch.testing.assert_close(*([p.grad_sample for p in norm.parameters()] for norm in norms))


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype", "frozen"), [("Llama", BF16, False), ("Zamba2", BF16, False), ("Llama", F32, True)]
)
def test_the_input_may_be_overwritten_where_the_module_allows_it(name, dtype, frozen, checkpointed, device):
    """A checkpoint does not notice the write, so its gradients would be wrong without an error."""

    def block(norm, x):
        h, gate = x * 1, x * 2
        h += norm(h, gate) if name == "Zamba2" else norm(h)
        return h * gate.add_(1)

    x, found = torch.randn(16, WIDTH, device=device, dtype=dtype, requires_grad=not frozen), []
    for norm in with_swapped_copy(NORMS[name]().to(device, dtype)):
        out = checkpoint(block, norm, x, use_reentrant=False) if checkpointed else block(norm, x)
        found.append(torch.autograd.grad(out.sum(), [norm.weight] if frozen else [norm.weight, x]))
    for want, got in zip(*found, strict=True):
        assert error(got, want) < 2**-6


@pytest.mark.parametrize(
    ("name", "mode"),
    [("nn.LayerNorm", torch.enable_grad), ("Llama", torch.no_grad)],
    ids=["saved", "no_grad"],
)
def test_the_input_is_not_copied_without_need(name, mode):
    _, swapped = with_swapped_copy(NORMS[name]().bfloat16())
    x = torch.randn(3, WIDTH, dtype=BF16, requires_grad=True)
    with mode(), mock.patch.object(torch.Tensor, "clone", autospec=True, side_effect=torch.clone) as clone:
        fused(swapped, x)
    assert not any(call.args[0] is x for call in clone.call_args_list)


def test_swapping_a_cpu_model_leaves_cuda_alone(monkeypatch):
    """Counting the GPUs already spoils them for a forked process, and autograd's engine counts them."""
    model, calls = nn.Sequential(nn.LayerNorm(WIDTH), NORMS["Llama"]()), mock.Mock()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    for name in ("is_available", "device_count", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, name, getattr(calls, name))
    monkeypatch.setattr(torch.autograd.Variable, "_execution_engine", calls.engine)
    assert swap_norms(model) == 2
    model.bfloat16()
    assert calls.mock_calls == []


@pytest.mark.parametrize("by", ["a move", "a second swap"])
def test_the_gpu_is_probed_once_when_the_model_reaches_it(by, monkeypatch):
    model = nn.Sequential(*(nn.LayerNorm(WIDTH, elementwise_affine=False) for _ in range(3)))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    swap_norms(model)
    probed, on_cpu = [], probe.Probe.roundings

    def roundings(self, formula, device):
        probed.append(device.type)
        for precision, rounding in on_cpu(self, formula, torch.device("cpu")):
            yield precision._replace(device_type=device.type), rounding

    monkeypatch.setattr(probe.Probe, "roundings", roundings)
    gpu = torch.device("cuda")
    assert not model[0].fused_match.has_run_on(gpu)
    if by == "a move":
        moved = mock.Mock(is_cuda=True, device=gpu)
        monkeypatch.setattr(torch.Tensor, "cuda", lambda *_: moved)
        monkeypatch.setattr(huggingface.swap, "Tensor", type(moved))
        model.cuda()
    else:
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        assert swap_norms(model) == 0
    assert probed.count("cuda") == 1 and all(norm.fused_match.has_run_on(gpu) for norm in model)


FORK = """
import multiprocessing, torch
from examples.huggingface import swap_norms

def train():
    out = model.cuda()(torch.randn(3, 32, device="cuda"))
    assert "NativeLayerNorm" not in out.grad_fn.name()
    out.sum().backward()

model = torch.nn.LayerNorm(32)
assert swap_norms(model) == 1 and not torch.cuda.is_initialized()
child = multiprocessing.get_context("fork").Process(target=train)
child.start()
child.join()
raise SystemExit(child.exitcode)
"""


@pytest.mark.cuda
@pytest.mark.release
def test_a_process_forked_after_the_swap_trains_on_the_gpu():
    python("-c", FORK)


def test_parameters_that_zero_3_has_emptied(device):
    original, x = NORMS["Llama"]().to(device), torch.randn(3, WIDTH, device=device)
    norm = copy.deepcopy(original)
    whole, norm.weight.ds_shape = norm.weight.data, norm.weight.shape
    norm.register_forward_pre_hook(lambda *_: setattr(norm.weight, "data", whole))
    norm.weight.data = whole.new_empty(0)
    assert swap_norms(norm) == 1
    torch.testing.assert_close(fused(norm, x), original(x))


@pytest.mark.parametrize("order", ["replace", "wrap replace", "replace wrap"])
def test_a_replaced_forward_is_named_also_beside_accelerates_wrapper(order):
    from accelerate.hooks import ModelHook, add_hook_to_module

    norm = nn.LayerNorm(WIDTH)
    for step in order.split():
        if step == "wrap":
            add_hook_to_module(norm, ModelHook())
        else:
            norm.forward = MethodType(only_on_a_gpu, norm)  # as Liger does
    assert swap_and_report(norm).left == {"": f"its forward has been replaced by {__name__}.only_on_a_gpu"}


def test_probing_leaves_no_trace(device):
    noisy = module_of(lambda m, x: rms(x) + torch.rand(()) * random.random(), [])
    gated = their("qwen3_next.Qwen3NextRMSNormGated", WIDTH)()  # builds its activation on each call
    model, fired = nn.ModuleList([nn.LayerNorm(WIDTH), gated, noisy]).to(device), []
    model[0].register_forward_pre_hook(lambda *_: fired.append("module"))
    model[0].weight.register_hook(lambda _: fired.append("gradient"))
    states = torch.get_rng_state(), random.getstate()
    with nn.modules.module.register_module_forward_hook(lambda *_: fired.append("global")):
        assert (swap_norms(model), fired) == (2, [])
        assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
        assert all(parameter.grad is None for parameter in model.parameters())
        fused(model[0], torch.randn(3, WIDTH, device=device)).sum().backward()
    assert fired == ["module", "global", "gradient"]


@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")],
    ids=["no_grad", "inference_mode", "autocast", "meta"],
)
def test_the_callers_mode_does_not_reach_the_probes(mode):
    norm = NORMS["Nemotron"]()
    with mode():
        report = swap_and_report(norm)
    assert report.swapped == {"": "layer norm, eps 1e-05, weight offset 1"}


def test_a_shared_norm_is_swapped_everywhere_and_once():
    norm = nn.LayerNorm(WIDTH)
    model, x = nn.Sequential(norm, nn.Sequential(norm)), torch.randn(3, WIDTH)
    want, handle = model(x), norm.register_forward_hook(lambda module, args, out: -out)
    assert swap_norms(model) == 1
    assert swap_and_report(model) == huggingface.Report()
    assert model[0] is model[1][0] is norm and isinstance(norm, nn.LayerNorm)
    torch.testing.assert_close(fused(norm, x), -want, rtol=1e-4, atol=1e-4)
    handle.remove()
    torch.testing.assert_close(fused(model, x, calls=2), want)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_clone_is_fused_and_has_its_own_weights(clone, device):
    original, swapped = with_swapped_copy(NORMS["Llama"]().to(device))
    cloned, x = clone(swapped), torch.randn(3, WIDTH, device=device)
    randomized(swapped)
    torch.testing.assert_close(fused(cloned, x), original(x))


def test_a_model_offloaded_with_a_device_map(device, tmp_path):
    from accelerate.hooks import remove_hook_from_module

    original, tokens = tiny("LlamaForCausalLM"), torch.randint(50, (2, 9), device=device)
    original.save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "lm_head"], device)
    places |= dict.fromkeys(["model.layers.1", "model.norm"], "disk")
    model = type(original).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offloaded")
    assert swap_norms(model) == 5 and swap_norms(model) == 0
    torch.testing.assert_close(fused(model, tokens, calls=5).logits, original.to(device)(tokens).logits)
    assert model.model.norm.weight.is_meta
    unhooked = remove_hook_from_module(model.model.layers[0].input_layernorm)
    fused(unhooked, torch.randn(3, WIDTH, device=device))


def test_the_hooks_of_diffusers_keep_wrapping_the_norm():
    from diffusers.hooks import HookRegistry, ModelHook

    class Double(ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    norm, x = nn.LayerNorm(WIDTH), torch.randn(3, WIDTH)
    for name in ("inner", "outer"):
        HookRegistry.check_if_exists_or_initialize(norm).register_hook(Double(), name)
    assert swap_norms(norm) == 1
    torch.testing.assert_close(fused(norm, x), 4 * F.layer_norm(x, [WIDTH]))


@pytest.mark.crossing(dynamic=[True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_swapped_norms_show_the_compiler_their_own_code(dynamic, device):
    norms = nn.ModuleList(NORMS[name]() for name in ("Zamba2", "T5", "two dimensions")).to(device)
    (original, swapped), graphs = with_swapped_copy(norms, norms=3), []

    def chain(norms, x, gate):
        return norms[2](norms[1](norms[0](x, gate=gate)))

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # may restart the trace
        graphs.append([str(node.target) for node in graph.graph.nodes if "normops" in str(node.target)])
        return compiled

    inputs = torch.randn(2, 3, 8, WIDTH, device=device, requires_grad=True)
    got = torch.compile(chain, backend=backend, fullgraph=True, dynamic=dynamic)(swapped, *inputs)
    want, dout = chain(original, *inputs), torch.randn_like(got)
    assert graphs == [[]]
    assert error(got, want) < 1e-6
    assert error(*(torch.autograd.grad(out, inputs, dout)[0] for out in (got, want))) < 1e-5


@pytest.mark.parametrize("strict", [False, True])
def test_a_swapped_model_exports(strict, device):
    original, swapped = with_swapped_copy(tiny("Qwen3ForCausalLM").to(device), norms=9)
    inputs = dict(input_ids=torch.randint(50, (2, 9), device=device), use_cache=False)
    program = torch.export.export(swapped, (), inputs, strict=strict)
    assert sum("normops" in str(node.target) for node in program.graph.nodes) == 9
    torch.testing.assert_close(program.module()(**inputs).logits, original(**inputs).logits)


# The command


def test_the_command_reports_on_a_folder(tmp_path, monkeypatch, capsys):
    import transformers

    tiny("Qwen3ForCausalLM").save_pretrained(tmp_path)
    letters = {letter: number for number, letter in enumerate("abcdefghijklmnopqrstuvwxyz")}
    transformers.Qwen2Tokenizer(vocab=letters, merges=[]).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["huggingface", str(tmp_path)])
    runpy.run_module("examples.huggingface", run_name="__main__")
    count, difference, formulas = capsys.readouterr().out.splitlines()
    assert count.endswith("swapped 9 norms") and float(difference.split()[-1]) < 1e-5
    assert formulas == "swapped 9, such as 'model.layers.0.self_attn.q_norm': RMS norm, eps 1e-06"


def test_the_command_says_that_it_needs_transformers(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setattr(sys, "argv", ["huggingface"])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_module("examples.huggingface", run_name="__main__")
    assert "pip install transformers" in capsys.readouterr().err
