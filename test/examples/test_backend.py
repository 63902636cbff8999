"""The backend for torch.compile: what it fuses, and the near misses that it must leave."""

import logging
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hopper_inputs import needs_hopper
from tiny_models import Backend, assert_as_accurate, inputs_for, result_and_gradients, tiny
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from examples.backend import gains, normops
from examples.backend.rewrite import rewrite

F32, BF16 = torch.float32, torch.bfloat16
ROTATION, ADD, GROUP = "norm and rotation", "add and norm", "group norm and SiLU"
ADAPTIVE, ADD_ADAPTIVE = "adaptive norm", "add and adaptive norm"

# Whole models. Where a model's graph breaks, its layers may share one graph, so only the kinds are known.
MODELS = {
    "Qwen3ForCausalLM": {"MLP block": 2, ROTATION: 4},
    "LlamaForCausalLM": {"MLP block": 2},
    "Phi3ForCausalLM": {"MLP block": 2},
    "Gemma3ForCausalLM": {"sandwich norm": 4, "gated MLP": 2, ROTATION: 4},
    "Olmo2ForCausalLM": {"sandwich norm": 1, "gated MLP": 2, ROTATION: 4},
    "Qwen3NextForCausalLM": {"gated norm", ADD, "gated MLP", ROTATION},
    "GptOssForCausalLM": {ADD},
    "GPT2LMHeadModel": {ADD: 4},
    "FluxTransformer2DModel": {ROTATION: 4, ADAPTIVE: 3, ADD_ADAPTIVE: 2},
    "WanTransformer3DModel": {ROTATION: 4, ADAPTIVE: 1, ADD_ADAPTIVE: 4, ADD: 2},
    "UNet2DConditionModel": {GROUP: 17, ADD: 2},
    "AutoencoderKL": {GROUP: 22},
}


@pytest.mark.crossing(name=[*MODELS][:1], dtype=[BF16])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_model(name, dtype, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, inputs, backend = tiny(name).to(device, dtype), inputs_for(name), Backend(on_cpu="eager")
    if name == "Qwen3NextForCausalLM":  # Inductor takes many minutes over its unrolled delta rule
        backend.on_gpu = "eager"
    ours = result_and_gradients(model, inputs, torch.compile(model, backend=backend))
    assert type(MODELS[name])(backend.fused) == MODELS[name]
    assert_as_accurate(ours, model, inputs)


@pytest.mark.release
@pytest.mark.parametrize("name", ["Qwen3ForCausalLM", "FluxTransformer2DModel", "WanTransformer3DModel"])
def test_one_graph_serves_every_length(name, device):
    model, backend = tiny(name).to(device), Backend()
    compiled = torch.compile(model, backend=backend, dynamic=True, fullgraph=True)
    for more in (6, 8):
        inputs = inputs_for(name)
        for key, axis in {"input_ids": 1, "hidden_states": -2, "img_ids": 0}.items():
            if key in inputs:
                inputs[key] = torch.cat(
                    [inputs[key], inputs[key].repeat_interleave(2, axis).narrow(axis, 0, more)], axis
                )
        assert_as_accurate(result_and_gradients(model, inputs, compiled), model, inputs)
    assert backend.fused == MODELS[name]


@pytest.mark.release
@pytest.mark.parametrize("name", ["Qwen3ForCausalLM", "Gemma3ForCausalLM", "UNet2DConditionModel"])
def test_float32_weights_under_autocast(name, device):
    model, inputs, backend = tiny(name).to(device), inputs_for(name), Backend()
    exact = result_and_gradients(model, inputs)
    in_bfloat16 = torch.autocast(device, BF16)
    ours = result_and_gradients(model, inputs, in_bfloat16(torch.compile(model, backend=backend)))
    assert backend.fused
    for got, eager, want in zip(
        ours, result_and_gradients(model, inputs, in_bfloat16(model)), exact, strict=True
    ):
        assert got.dtype == eager.dtype and (got - want).norm() <= 2 * (eager - want).norm()


# Small graphs, on the tensors of `operands`


def operands(device, width=16):
    shapes = dict(x=(3, 5, width), y=(3, 5, width), w=(width,), v=(width,), scale=(3, 1, width))
    shapes |= dict(q=(3, 5, 2, width), cos=(5, 1, width), sin=(5, 1, width), image=(2, width, 3, 5))
    shapes |= dict(gate=(24, width), up=(24, width), down=(width, 24), bias=(24,))
    return SimpleNamespace(
        **{key: torch.randn(size, device=device, requires_grad=True) for key, size in shapes.items()}
    )


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def layer(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) / torch.sqrt((x - mean).square().mean(-1, keepdim=True) + 1e-5)


def turned(x, sign=-1):
    first, second = x.chunk(2, -1)
    return torch.cat([sign * second, first], -1)


def by_pairs(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def mlp(t, x, activation=F.silu, bias=None):
    return F.linear(activation(F.linear(x, t.gate, bias)) * F.linear(x, t.up), t.down)


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


def block(t, norm=rms):
    stream = t.x + t.y
    return stream + mlp(t, norm(stream) * t.w)


def assert_fuses(function, fused, device):
    t, backend = operands(device), Backend()
    found = []
    for call in (torch.compile(function, backend=backend, fullgraph=True), function):
        out = call(t)
        results = out if isinstance(out, tuple) else (out,)
        douts = [torch.randn(r.shape, generator=torch.Generator().manual_seed(1)).to(r) for r in results]
        for leaf in (leaves := vars(t).values()):
            leaf.grad = None
        torch.autograd.backward(results, douts)
        found.append([*results, *(torch.zeros(()) if leaf.grad is None else leaf.grad for leaf in leaves)])
    assert backend.fused == fused
    for got, want in zip(*found, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert (got - want).norm() <= 1e-4 * want.norm()
    assert found[0][0].stride() == found[1][0].stride()


SPELLINGS = {
    "a layer norm written out": (lambda t: layer(t.x + t.y) * t.w + t.v, ADD),
    "a root and a quotient": (
        lambda t: (s := t.y.add(t.x)) / ((s * s).sum(-1, True) / 16 + 1e-3).sqrt(),
        ADD,
    ),
    "a weight offset": (lambda t: F.rms_norm(t.x + t.y, [16], t.w + 1), ADD),
    "the stream is used again": (lambda t: (rms(s := t.x + t.y) * t.w, s * 2), ADD),
    "transposed rows": (lambda t: rms(t.x.transpose(0, 1) + t.y.transpose(0, 1)), ADD),
    "a gate first": (lambda t: rms(F.silu(t.y) * t.x) * t.w, "gated norm"),
    "a sigmoid gate": (lambda t: t.y.sigmoid() * (t.w * rms(t.x)), "gated norm"),
    "a scale alone": (lambda t: rms(t.x) * (t.scale + 1), ADAPTIVE),
    "half tables": (lambda t: by_pairs(rms(t.q), t.cos[..., :8], t.sin[..., :8]), ROTATION),
    "the sine first": (lambda t: turned(q := rms(t.q) * t.w) * t.sin + t.cos * q, ROTATION),
    "SiLU written out": (lambda t: mlp(t, t.x, lambda g: g * g.sigmoid()), "gated MLP"),
    "GELU written out": (lambda t: mlp(t, t.x, tanh_gelu), "gated MLP"),
    "an MLP after a layer norm": (lambda t: mlp(t, layer(t.x)), "gated MLP"),
    "a block": (block, "MLP block"),
    "a group norm": (lambda t: F.silu(F.group_norm(t.image, 4, t.w), inplace=True), GROUP),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling(name, device):
    function, kind = SPELLINGS[name]
    assert_fuses(function, {kind: 1}, device)


def scale_without_gradient(t):
    s = t.x + t.y
    with torch.no_grad():
        scale = torch.rsqrt(s.pow(2).mean(-1, keepdim=True) + 1e-6)
    return s * scale


def overwrites_a_summand(t):
    x = t.x * 2
    s = x + t.y
    x[0] = 0
    return rms(s), x


def overwrites_the_sum(t):
    s = t.x + t.y
    s.view(-1)[::2].mul_(3)
    return rms(s)


def reads_the_sum_early(t):
    s = t.x + t.y
    return s.cumsum(1), rms(s)


def hooks_a_projection(t):
    gate = F.linear(t.x, t.gate)
    return F.linear(F.silu(gate) * F.linear(t.x, t.up), t.down), gate.amax()


def rotates_some_tokens(t):
    q = rms(t.q)
    return q * t.cos + torch.cat([turned(q[:, :4]), q[:, 4:]], 1) * t.sin


NEAR_MISSES = {
    "eps outside the root": lambda t: (s := t.x + t.y) / (s.pow(2).mean(-1, True).sqrt() + 1e-6),
    "eps as a floor": lambda t: (s := t.x + t.y) * s.pow(2).mean(-1, True).clamp(min=1e-6).rsqrt(),
    "a sum for the mean": lambda t: (s := t.x + t.y) * (s.pow(2).sum(-1, True) + 1e-6).rsqrt(),
    "an unbiased variance": lambda t: (
        ((s := t.x + t.y) - s.mean(-1, True)) / (s.var(-1, keepdim=True) + 1e-5).sqrt()
    ),
    "over two dimensions": lambda t: F.layer_norm(t.x + t.y, [5, 16]),
    "over the tokens too": lambda t: (s := t.x + t.y) * (s.pow(2).mean((1, 2), True) + 1e-6).rsqrt(),
    "a detached scale": lambda t: (s := t.x + t.y) * (s.detach().pow(2).mean(-1, True) + 1e-6).rsqrt(),
    "a scale without gradient": scale_without_gradient,
    "a scaled summand": lambda t: rms(torch.add(t.x, t.y, alpha=2)),
    "a summand that broadcasts": lambda t: rms(t.x + t.scale),
    "keyword arguments": lambda t: (
        torch.sub(input=(s := t.x + t.y), other=s.mean(-1, True)) * (s.var(-1, keepdim=True) + 1e-5).rsqrt()
    ),
    "a complex offset": lambda t: (layer(t.x) * (t.w + 1j)).abs(),
    "float64": lambda t: rms(t.x.double() + t.y.double()),
    "an overwritten summand": overwrites_a_summand,
    "an overwritten sum": overwrites_the_sum,
    "a sum that is read early": reads_the_sum_early,
    "a statistic that is used": lambda t: (
        (s := t.x + t.y) * (r := (s.pow(2).mean(-1, True) + 1e-6).rsqrt()),
        r,
    ),
    "a scale with no 1": lambda t: layer(t.x) * t.scale + t.v,
    "a scale plus 2": lambda t: layer(t.x) * (2 + t.scale),
    "a GELU gate": lambda t: rms(t.x) * F.gelu(t.y),
    "a reflection": lambda t: (q := rms(t.q)) * t.cos + turned(q, sign=1) * t.sin,
    "a rotation of some tokens": rotates_some_tokens,
    "a normed query that is kept": lambda t: ((q := rms(t.q)) * t.cos + turned(q) * t.sin, q),
    "a layer norm before the rotation": lambda t: (q := layer(t.q)) * t.cos + turned(q) * t.sin,
    "the exact GELU": lambda t: mlp(t, t.x, F.gelu),
    "a clamped gate": lambda t: mlp(t, t.x, lambda g: F.silu(g.clamp(max=1e3))),
    "a steeper SiLU": lambda t: mlp(t, t.x, lambda g: g * torch.sigmoid(1.702 * g)),
    "a projection with a bias": lambda t: mlp(t, t.x, bias=t.bias),
    "a projection that is used": hooks_a_projection,
    "two inputs": lambda t: F.linear(F.silu(F.linear(t.x, t.gate)) * F.linear(t.y, t.up), t.down),
    "a group norm that is kept": lambda t: (F.silu(g := F.group_norm(t.image, 4)), g),
    "a group norm and GELU": lambda t: F.gelu(F.group_norm(t.image, 4)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left(name):
    assert_fuses(NEAR_MISSES[name], {}, "cpu")


@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (lambda t: rms(t.y + rms(t.x, 1e-5) * t.w) * t.v, {ADD: 1}),
        (lambda t: rms(t.y + rms(t.x) * (1 + t.w)) * t.v, {ADD: 1}),
        (lambda t: ((s := t.x + t.y) + mlp(t, rms(s)), s), {"MLP block": 1}),
        (lambda t: (t.x + mlp(t, h := rms(t.x)), h), {"gated MLP": 1}),
        (lambda t: t.y + mlp(t, rms(t.x)), {"gated MLP": 1}),
    ],
    ids=["two eps", "two offsets", "a stream that is kept", "normed rows that are kept", "another stream"],
)
def test_a_smaller_fusion_takes_what_a_larger_cannot(function, fused):
    assert_fuses(function, fused, "cpu")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_the_graph(reentrant, device):
    assert_fuses(
        lambda t: checkpoint(lambda x: mlp(t, x), t.x, use_reentrant=reentrant), {"gated MLP": 1}, device
    )


@pytest.mark.parametrize(
    ("step", "fused"),
    [
        (lambda h, t: rms(h.float()), ADD),
        (lambda h, t: rms(h.float()) * F.silu(t.y), "gated norm"),
        (lambda h, t: layer(h.float()) * (1 + t.scale), ADD_ADAPTIVE),
    ],
)
def test_a_write_to_what_the_subgraph_did_not_save(step, fused, device):
    def function(t):
        h = t.x.bfloat16() + t.y.bfloat16()
        h += step(h, t).bfloat16()
        return h.float().square().sum()

    t, backend = operands(device), Backend()
    got, want = (
        torch.autograd.grad(call(t), t.x)[0] for call in (torch.compile(function, backend=backend), function)
    )
    assert backend.fused == {fused: 1} and (got - want).norm() < 2**-6 * want.norm()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, scale: x / (x.sum(-1, keepdim=True) + scale),
        lambda x, scale: rms(x + x.cos()) * scale,
        lambda x, scale: (
            F.linear(F.gelu(F.linear(x.mT, x.new_ones(5, 3))), x.new_ones(x.shape[1], 5)) * scale
        ),
    ],
    ids=["not a norm", "a norm", "not an MLP"],
)
def test_a_dynamic_width_and_a_changing_float_stay_dynamic(function):
    graphs = []

    def backend(graph, inputs):
        graphs.append(rewrite(graph, everywhere=True))
        return graph

    compiled = torch.compile(function, backend=backend, dynamic=True, fullgraph=True)
    for width in (7, 9, 12):
        x = torch.rand(3, width)
        torch.testing.assert_close(compiled(x, width / 8), function(x, width / 8))
    assert graphs == [{}]


def test_forward_mode_derivatives_are_left():
    def function(x, y):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(rms(forward_ad.make_dual(x, y) + y)).tangent

    (x, y), backend = torch.randn(2, 3, 16), Backend(on_cpu="eager")
    torch.testing.assert_close(torch.compile(function, backend=backend)(x, y), function(x, y))
    assert not backend.fused


def test_dropout_stays_outside_the_match():
    t, backend = operands("cpu"), Backend()
    out = torch.compile(lambda: F.dropout(F.silu(F.group_norm(t.image, 4)), 0.5), backend=backend)()
    assert backend.fused == {GROUP: 1} and 0.3 < (out == 0).float().mean() < 0.7


def test_a_symbolic_eps_is_guarded():
    norm, (x, y), backend = tiny("LlamaForCausalLM").model.norm, torch.randn(2, 3, 32), Backend()
    compiled = torch.compile(lambda: norm(x + y), backend=backend, dynamic=True)
    for norm.variance_epsilon in (1e-6, 0.5, 2.0):
        torch.testing.assert_close(compiled(), norm(x + y))
    assert backend.fused == {ADD: 3}


def test_the_default_eps_of_a_16_bit_rms_norm(device):
    x, y = torch.randn(2, 4, 16, device=device, dtype=BF16) * 1e-4
    got = torch.compile(lambda: F.rms_norm(x + y, [16]), backend=(backend := Backend()))()
    assert backend.fused == {ADD: 1}
    torch.testing.assert_close(got, F.rms_norm(x + y, [16]), rtol=2e-2, atol=1e-3)


def test_the_checks_leave_the_random_state_alone():
    t, state = operands("cpu"), torch.get_rng_state()
    torch.compile(block, backend=lambda graph, _: rewrite(graph, everywhere=True) and graph)(t)
    assert torch.equal(torch.get_rng_state(), state)


# Where it fuses by default, and what it hands to Inductor


def logged(caplog, monkeypatch, function, *inputs, **settings):
    """Also what Inductor was given. Nothing runs, so the inputs may be large."""
    given = {}

    def inductor(graph, inputs, options):
        given.update(options)
        return lambda *_: [torch.zeros(())] * len(graph.graph.output_node().args[0])

    monkeypatch.setattr(torch._inductor, "compile", inductor)
    with caplog.at_level(logging.INFO, "examples.backend"):
        torch.compile(function, backend=normops, **settings)(*inputs)
    return [record.message for record in caplog.records if record.name == "examples.backend"], given


def test_the_cpu_is_left_to_inductor(caplog, monkeypatch):
    messages, _ = logged(caplog, monkeypatch, lambda t: mlp(t, t.x), operands("cpu"))
    assert messages == ["left 1 × gated MLP, because a gain has been measured only on Hopper GPUs"]


def test_the_mode_and_the_options_reach_inductor(caplog, monkeypatch):
    options = {"normops.everywhere": True, "shape-padding": False}
    messages, given = logged(caplog, monkeypatch, block, operands("cpu"), options=options)
    assert (messages, given) == (["fused 1 × MLP block"], {"shape_padding": False})
    assert logged(caplog, monkeypatch, block, operands("cpu"), mode="reduce-overhead")[1] == {
        "triton.cudagraphs": True
    }


def test_eager_roundings_are_kept_for_those_who_ask(caplog, monkeypatch):
    options = {"normops.everywhere": True, "emulate_precision_casts": True}
    messages, _ = logged(caplog, monkeypatch, block, operands("cpu"), options=options)
    assert messages == ["left the graph, because emulate_precision_casts is set"]


@pytest.mark.parametrize(
    ("rows", "trains", "dtype", "verdict"),
    [
        (1, False, BF16, "fused"),
        (1, True, BF16, "cuBLAS is as fast"),
        (512, False, BF16, "cuBLAS is as fast"),
        (4096, True, BF16, "fused"),
        (4096, True, F32, "16-bit"),
    ],
)
def test_the_size_and_the_dtype_decide(rows, trains, dtype, verdict, caplog, monkeypatch):
    monkeypatch.setattr(gains, "is_on_hopper", lambda _: True)
    shapes = dict(x=(rows, 1024), gate=(64, 1024), up=(64, 1024), down=(1024, 64))
    t = SimpleNamespace(
        **{key: torch.empty(size, dtype=dtype, requires_grad=trains) for key, size in shapes.items()}
    )
    (message,), _ = logged(caplog, monkeypatch, lambda: mlp(t, t.x))
    assert verdict in message


@pytest.mark.release
def test_inductor_compiles_the_result(device):
    t = operands(device)
    compiled = torch.compile(block, backend=normops, options={"normops.everywhere": True})
    torch.testing.assert_close(compiled(t), block(t), rtol=1e-4, atol=1e-3)


@pytest.mark.release
@needs_hopper
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_model_that_is_large_enough_for_the_default_rules(mode, caplog):
    sizes = dict(
        hidden_size=1024, intermediate_size=2048, num_attention_heads=8, num_key_value_heads=8, head_dim=128
    )
    model = tiny("Qwen3ForCausalLM", num_hidden_layers=1, use_cache=False, **sizes).to("cuda", BF16)
    compiled, inputs = (
        torch.compile(model, backend=normops, mode=mode),
        dict(input_ids=torch.randint(50, (32, 128))),
    )
    with caplog.at_level(logging.INFO, "examples.backend"):
        for _ in range(3):  # the third replays a CUDA graph
            torch.compiler.cudagraph_mark_step_begin()
            ours = [tensor.detach().clone() for tensor in result_and_gradients(model, inputs, compiled)]
    assert {"fused 1 × MLP block", f"fused 2 × {ROTATION}"} <= set(caplog.messages)
    assert_as_accurate(ours, model, inputs)
