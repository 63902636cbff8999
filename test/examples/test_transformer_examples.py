"""The quickstart, the modules, the plain ops and the GPT."""

from types import SimpleNamespace

import oracle
import pytest
import torch
from compare import compile_backend
from programs import python
from torch import nn

from examples import gpt, modules, plain, training


@pytest.mark.release
def test_quickstart():
    table = python("-m", "examples.quickstart", "--rows", 256, "--width", 64).splitlines()[2:]
    rows = {line[:20].strip(): list(map(float, line[20:].split())) for line in table}
    assert list(rows) == ["PyTorch", "normops", "PyTorch, compiled", "normops, compiled"]
    assert rows["normops"][0] <= 2 * rows["PyTorch"][0]
    assert rows["normops"][2] < rows["PyTorch"][2]


def randomized(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("LayerNorm", (8,), {}),
        ("LayerNorm", ((3, 8), 0.1), dict(bias=False)),
        ("LayerNorm", (8,), dict(elementwise_affine=False)),
        ("RMSNorm", (8,), {}),
        ("RMSNorm", ([3, 8], 0.1), {}),
    ],
)
def test_modules_stand_in_for_torch_nns(name, args, options, device):
    theirs, ours = [getattr(source, name)(*args, **options, device=device) for source in (nn, modules)]
    ours.load_state_dict(randomized(theirs).state_dict())
    x = torch.randn(2, 3, 8, device=device) * 1e-3  # small enough for eps to matter
    torch.testing.assert_close(ours(x), theirs(x))
    with pytest.raises(ValueError, match="x must end in the dimensions"):
        ours(x.mT)


def test_swish_layer_norm_module():
    ours, x = modules.SwishLayerNorm(8), torch.randn(3, 8)
    ours.load_state_dict((theirs := randomized(nn.LayerNorm(8))).state_dict())
    torch.testing.assert_close(ours(x), x * theirs(x).sigmoid())


@pytest.mark.parametrize("group_norm", [False, True])
def test_stu_layer(group_norm):
    config = modules.STULayerConfig(8, num_heads=2, hidden_dim=3, attention_dim=4, use_group_norm=group_norm)
    layer, norm_size = modules.STULayer(config).eval(), 2 if group_norm else 6
    shapes = dict(_input_norm_weight=[8], _input_norm_bias=[8], _uvqk_weight=[8, 28], _uvqk_beta=[28])
    shapes |= dict(_output_norm_weight=[norm_size], _output_norm_bias=[norm_size], _output_weight=[18, 8])
    theirs = {name: torch.randn(shape) for name, shape in shapes.items()}
    layer.load_state_dict(theirs)
    x, offsets, targets = torch.randn(9, 8), torch.tensor([0, 4, 9]), torch.tensor([2, 3])
    batch = dict(x=x, x_lengths=offsets.diff(), x_offsets=offsets, max_seq_len=5, num_targets=targets)
    want = oracle.hstu_layer(
        x, 5, *theirs.values(), 2, 4, 3, group_norm=group_norm, seq_offsets=offsets, num_targets=targets
    )
    torch.testing.assert_close(layer(**batch), want, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(layer.train()(**batch), want, atol=0.1)


def stu_layer(**settings):
    """Always with the same weights."""
    torch.manual_seed(0)
    return modules.STULayer(modules.STULayerConfig(8, 2, 3, 4, **settings)).eval()


def test_stu_layer_divides_by_a_fixed_scaling_seqlen():
    """The input is small, or the norm after attention would hide the divisor."""
    x, offsets = torch.randn(9, 8) * 1e-4, torch.tensor([0, 4, 9])
    layer = stu_layer(scaling_seqlen=200)
    weights = None, None, layer._uvqk_weight, None, None, None, layer._output_weight
    got = layer(x, None, offsets, 5, None)
    torch.testing.assert_close(got, plain.hstu_layer(x, offsets, 200, *weights, 2, 4, 3))
    assert not torch.allclose(got, stu_layer()(x, None, offsets, 5, None), rtol=0.1)


@pytest.mark.parametrize("target_aware", [False, True])
def test_stu_layers_semi_local_mask_replaces_the_usual_one(target_aware):
    x, offsets, targets = torch.randn(8, 8), torch.tensor([0, 8]), torch.tensor([1])
    layer = stu_layer(sla_k1=3, sla_k2=1, contextual_seq_len=2, max_attn_len=1, target_aware=target_aware)
    ranges = [[[0, min(i + 1, 2)], [i - 2, i + 1]] for i in range(8)]
    if target_aware:
        ranges[-1] = [[0, 7], [0, 0]]
    want = stu_layer()(x, None, offsets, 8, None, key_ranges=torch.tensor(ranges))
    torch.testing.assert_close(layer(x, None, offsets, 8, targets), want)


def test_stu_layer_copies_another_librarys_config_and_loses_none_of_it():
    theirs = SimpleNamespace(embedding_dim=8, num_heads=2, hidden_dim=3, attention_dim=4, max_attn_len=2)
    layer = modules.STULayer(theirs)
    theirs.max_attn_len, theirs.norm_eps = 5, 0.1
    assert layer.config == modules.STULayerConfig(8, 2, 3, 4, max_attn_len=2)
    with pytest.raises(TypeError, match="norm_eps"):
        modules.STULayer(theirs)


def test_the_plain_layer_refuses_what_it_would_get_wrong():
    x, offsets, weights = torch.randn(9, 8), torch.tensor([0, 6, 9]), (torch.randn(8, 28), torch.randn(18, 8))
    arguments = None, None, weights[0], None, None, None, weights[1], 2, 4, 3
    with pytest.raises(RuntimeError, match="longer than the padded length"):
        plain.hstu_layer(x, offsets, 5, *arguments)
    for name, value in dict(num_targets=torch.tensor([1, 1]), max_attn_len=2, group_norm=True).items():
        with pytest.raises(NotImplementedError, match=name):
            plain.hstu_layer(x, offsets, 6, *arguments, **{name: value})


def ranges_and_bias(tokens, device):
    """The position table is shorter than a sequence, and the times are too large for a float."""
    options = dict(
        key_ranges=torch.randint(-2, 9, (tokens, 3, 2)), time_boundaries=torch.tensor([1, 3, 3, 8])
    )
    options |= {name: 2**60 + torch.randint(12, (tokens,)) for name in ("query_times", "key_times")}
    options = {name: tensor.to(device) for name, tensor in options.items()}
    tables = torch.randn(2, 5, device=device)
    return options | dict(position_bias=tables[0].requires_grad_(), time_bias=tables[1].requires_grad_())


def test_stu_layer_passes_on_ranges_and_bias(device):
    layer = modules.STULayer(modules.STULayerConfig(8, 2, 3, 4, causal=False)).to(device).eval()
    x, offsets = torch.randn(9, 8, device=device), torch.tensor([0, 2, 9], device=device)
    options = ranges_and_bias(9, device)
    weights = None, None, layer._uvqk_weight, None, None, None, layer._output_weight
    want = plain.hstu_layer(x, offsets, 7, *weights, 2, 4, 3, causal=False, **options)
    torch.testing.assert_close(layer(x, None, offsets, 7, None, **options), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("left_out", ["nothing", "ranges", "position", "time"])
def test_plain_attention_has_the_ops_ranges_and_bias(causal, left_out, device):
    """With an empty sequence and two rows of padding."""
    options = {name: value for name, value in ranges_and_bias(13, device).items() if left_out not in name}
    qkv = torch.randn(3, 13, 2, 4, device=device, requires_grad=True)
    offsets, dout = torch.tensor([0, 4, 4, 11], device=device), torch.randn_like(qkv[0])
    inputs, found = [qkv, *(value for value in options.values() if value.requires_grad)], []
    for ops in (plain, torch.ops.normops):
        out = ops.hstu_mha(8, 0.5, *qkv, offsets, causal, **options)
        found.append((out, torch.autograd.grad(out, inputs, dout)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("ours", "theirs"), [(modules.DropoutAddLayerNorm, nn.LayerNorm), (modules.DropoutAddRMSNorm, nn.RMSNorm)]
)
def test_dropout_add_modules(ours, theirs, device):
    x0, residual = torch.randn(2, 16, 8, device=device)
    norm = randomized(theirs(8, eps=1e-5, device=device))
    post, pre = ours(8, p=0.5, device=device).eval(), ours(8, True, 0.5, 1e-5, True, device, torch.float32)
    for module in (post, pre):
        module.load_state_dict(norm.state_dict())
    torch.testing.assert_close(post(x0, residual), norm(x0 + residual))
    out, total = pre(x0.half())
    assert (out.dtype, total.dtype) == (torch.float16, torch.float32)
    assert set((total / x0.half()).unique().tolist()) == {0, 2}
    torch.testing.assert_close(out, norm(total).half())


@pytest.mark.release
@pytest.mark.parametrize("variant", [{}, dict(parallel=True), dict(drop_path=0.25)], ids=str)
def test_the_compiled_gpt_follows_its_twins_loss_curve(variant, device):
    curves, backend = [], compile_backend(device) if variant else "inductor"
    for twin in (False, True):
        torch.manual_seed(0)
        config = gpt.Config(width=32, layers=1, context=16, dropout=0.0, plain=twin, **variant)
        model = gpt.GPT(config).to(device)
        model = model if twin else torch.compile(model, fullgraph=True, backend=backend)
        with torch._inductor.config.patch(fallback_random=True):  # both drop the same samples
            curves.append(torch.tensor(gpt.train(model, config, 40, training.World(torch.device(device)))))
    assert curves[0][-1] < 0.75 * curves[0][0]
    torch.testing.assert_close(*curves, rtol=0, atol=2e-2 if device == "cuda" else 1e-4)  # the GPU uses bf16


def test_stochastic_depth_skips_whole_samples_and_rescales_the_rest():
    model, tokens = (
        gpt.GPT(gpt.Config(width=32, layers=1, dropout=0.0, drop_path=0.5)),
        torch.randint(256, (8, 5)),
    )
    x, outcomes = model.tokens(tokens) + model.positions.weight[:5], []
    for scales in ((0, 0), (0, 2), (2, 0), (2, 2)):
        stream = x
        for norm, branch, scale in zip(model.norms, model.layers, scales, strict=False):
            stream = stream + scale * branch(norm(stream))
        outcomes.append(model.layers[-1](model.norms[-1](stream)))
    matches = ((torch.stack(outcomes) - model(tokens)).abs().amax((2, 3)) < 1e-4).int()
    assert matches.sum(0).tolist() == [1] * 8
    assert (matches[2:].sum(), matches[1::2].sum()) == (4, 4)
