"""The DiT and Gemma examples, against their plain twins and against diffusers and transformers."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from compare import comparable, compile_backend, cotangent
from torch import nn
from torch.utils._pytree import tree_map

from examples import dit, gemma, plain

DIT = dit.Config(width=32, heads=2, layers=2, patches=9, patch_width=4)
GEMMA = gemma.Config(width=32, heads=4, kv_heads=2, head_size=16, mlp_width=48, context=12, vocabulary=50)
MODELS = {"dit": (dit.DiT, DIT), "gemma": (gemma.Gemma, GEMMA)}
each_model = pytest.mark.parametrize("name", MODELS)


def randomized(model):
    """New modulators and norm weights are zero, which would hide a mix-up among them."""
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2)
    return model


def model_and_twin(name, device):
    kind, config = MODELS[name]
    model, twin = randomized(kind(config)), kind(dataclasses.replace(config, plain=True))
    twin.load_state_dict(model.state_dict())
    return model.to(device), twin.to(device)


def batch(name, device):
    """The inputs, and the loss of a model's result."""
    if name == "dit":
        images, noise = torch.randn(2, 3, DIT.patches, DIT.patch_width, device=device)
        return (images + noise, torch.randn(3, DIT.width, device=device)), lambda out: F.mse_loss(out, noise)
    tokens = torch.randint(GEMMA.vocabulary, (3, 10), device=device)
    return (tokens[:, :-1],), lambda logits: F.cross_entropy(logits.mT, tokens[:, 1:])


def with_gradients(out, owner):
    """The result, and the gradient of each of the owner's parameters."""
    names, parameters = zip(*owner.named_parameters(), strict=True)
    grads = torch.autograd.grad(out, parameters, cotangent(out))
    return {"result": out.detach(), **dict(zip(names, grads, strict=True))}


def assert_close(got, want):
    """In float32, with sums taken in another order."""
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@each_model
def test_results_and_gradients_are_the_twins(name, device):
    inputs, _ = batch(name, device)
    assert_close(*[with_gradients(model(*inputs), model) for model in model_and_twin(name, device)])


@each_model
def test_under_autocast_it_is_as_accurate_as_the_twin(name, device):
    def flat(model, autocast):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            out = model(*inputs)
        result, *grads = with_gradients(out, model).values()
        return result, torch.cat([grad.flatten() for grad in grads])

    (model, twin), (inputs, _) = model_and_twin(name, device), batch(name, device)
    exact = flat(twin, autocast=False)
    for ours, theirs, want in zip(flat(model, autocast=True), flat(twin, autocast=True), exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - want).norm() <= 2 * (theirs - want).norm()


@pytest.mark.release
@each_model
def test_compiled_it_follows_the_twins_loss_curve(name, device):
    (inputs, loss_of), (kind, config), curves = batch(name, device), MODELS[name], []
    backend = compile_backend(device)
    for twin in (False, True):
        torch.manual_seed(0)
        model = kind(dataclasses.replace(config, plain=twin)).to(device)
        model = model if twin else torch.compile(model, fullgraph=True, backend=backend)
        optimizer, curve = torch.optim.AdamW(model.parameters(), lr=2e-3), []
        for _ in range(20):
            optimizer.zero_grad()
            (loss := loss_of(model(*inputs))).backward()
            optimizer.step()
            curve.append(loss.item())
        curves.append(curve)
    assert curves[0][-1] < 0.75 * curves[0][0]
    assert_close(*curves)


def test_a_new_dit_block_is_the_identity(device):
    x, condition = torch.randn(2, 5, DIT.width, device=device), torch.randn(2, DIT.width, device=device)
    stream = dit.Block(DIT).to(device)(dit.Stream(x), condition)
    assert torch.equal(stream.residual + stream.gate * stream.branch, x)


def run_with(weights, model, *inputs, device):
    """The weights keep their history, so gradients reach the model on the CPU that they came from."""
    assert weights.keys() == model.state_dict().keys()
    weights = {name: weight.to(device) for name, weight in weights.items()}
    return torch.func.functional_call(model.to(device), weights, tuple(t.to(device) for t in inputs)).cpu()


def packed(name, *linears):
    """Their parameters as those of one projection."""
    kinds = dict(linears[0].named_parameters())
    return {f"{name}.{kind}": torch.cat([getattr(linear, kind) for linear in linears]) for kind in kinds}


@pytest.mark.release
def test_the_dit_is_that_of_diffusers(device):
    from diffusers import DiTTransformer2DModel

    theirs = DiTTransformer2DModel(
        num_attention_heads=DIT.heads,
        attention_head_dim=DIT.width // DIT.heads,
        in_channels=DIT.patch_width,
        num_layers=DIT.layers,
        sample_size=3,
        patch_size=1,
        num_embeds_ada_norm=10,
        norm_eps=1e-6,
    )
    embed_condition = randomized(theirs).eval().transformer_blocks[0].norm1.emb
    weights = packed("embedding", theirs.pos_embed.proj) | {"positions": theirs.pos_embed.pos_embed[0]}
    weights["embedding.weight"] = weights["embedding.weight"].flatten(1)
    weights |= packed("modulation", theirs.proj_out_1) | packed("head", theirs.proj_out_2)
    for i, block in enumerate(theirs.transformer_blocks):
        block.norm1.emb = embed_condition  # diffusers gives each block a copy of its own
        weights |= packed(f"layers.{i}.modulation", block.norm1.linear)
        weights |= packed(f"layers.{i}.attention.qkv", block.attn1.to_q, block.attn1.to_k, block.attn1.to_v)
        weights |= packed(f"layers.{i}.attention.out", block.attn1.to_out[0])
        weights |= packed(f"layers.{i}.mlp.0", block.ff.net[0].proj)
        weights |= packed(f"layers.{i}.mlp.2", block.ff.net[2])

    images, timesteps, labels = torch.randn(2, DIT.patch_width, 3, 3), torch.tensor([3, 700]), torch.arange(2)
    condition = embed_condition(timesteps, labels, hidden_dtype=torch.float32)
    got = run_with(weights, dit.DiT(DIT), images.flatten(2).mT, condition, device=device)
    want = theirs(images, timesteps, labels).sample.flatten(2).mT
    assert_close(with_gradients(got, theirs), with_gradients(want, theirs))


@pytest.mark.release
def test_the_gemma_is_that_of_transformers(device):
    from transformers import Gemma3ForCausalLM, Gemma3TextConfig

    config = Gemma3TextConfig(
        vocab_size=GEMMA.vocabulary,
        hidden_size=GEMMA.width,
        intermediate_size=GEMMA.mlp_width,
        num_hidden_layers=GEMMA.layers,
        num_attention_heads=GEMMA.heads,
        num_key_value_heads=GEMMA.kv_heads,
        head_dim=GEMMA.head_size,
        query_pre_attn_scalar=GEMMA.head_size,
        layer_types=["full_attention"] * GEMMA.layers,
        pad_token_id=None,
    )
    theirs = randomized(Gemma3ForCausalLM(config))
    first_norm, *next_norms = [*(layer.input_layernorm for layer in theirs.model.layers), theirs.model.norm]
    weights = {"tokens.weight": theirs.model.embed_tokens.weight, "before_first": first_norm.weight}
    for i, (layer, next_norm) in enumerate(zip(theirs.model.layers, next_norms, strict=True)):
        attention = layer.self_attn
        weights |= packed(f"layers.{i}.attention.qkv", attention.q_proj, attention.k_proj, attention.v_proj)
        sources = {
            "attention.q_norm": attention.q_norm,
            "attention.k_norm": attention.k_norm,
            "attention.out.weight": attention.o_proj,
            "after_attention": layer.post_attention_layernorm,
            "before_mlp": layer.pre_feedforward_layernorm,
            "mlp.gate.weight": layer.mlp.gate_proj,
            "mlp.up.weight": layer.mlp.up_proj,
            "mlp.down.weight": layer.mlp.down_proj,
            "after_mlp": layer.post_feedforward_layernorm,
            "before_next": next_norm,
        }
        weights |= {f"layers.{i}.{name}": source.weight for name, source in sources.items()}

    tokens = torch.randint(GEMMA.vocabulary, (2, 9))
    got = run_with(weights, gemma.Gemma(GEMMA), tokens, device=device)
    assert_close(with_gradients(got, theirs), with_gradients(theirs(tokens).logits, theirs))


X, SAMPLE, TABLE = (2, 3, 4, 8), (2, 1, 1, 8), (3, 8)
CALLS = [  # an op, the shapes of its tensors, and its options
    *[
        (f"modulated_{norm}", [X, SAMPLE, X, (8,), (8,)], dict(eps=0.1))
        for norm in ("layer_norm", "rms_norm")
    ],
    ("modulated_layer_norm", [X, None, None], dict(out_dtype=torch.float64)),
    ("add_modulated_layer_norm", [X, X, None, None, SAMPLE], {}),
    ("add_modulated_rms_norm", [X, X, SAMPLE, (8,), None, (8,), (8,)], dict(eps=0.1)),
    ("gated_rms_norm", [X, X, (8,)], dict(activation="sigmoid", weight_offset=1.0)),
    ("gated_rms_norm", [X, X, (8,)], dict(group_size=4, norm_before_gate=False, weight_offset=1.0, eps=0.1)),
    ("gated_rms_norm", [X, None], dict(group_size=2)),
    ("rms_norm_rope", [X, None, (2, 3, 4), (2, 3, 4)], dict(interleaved=True)),
    *[
        ("rms_norm_rope", [X, weight, TABLE, TABLE], dict(across_heads=across, weight_offset=1.0, eps=0.1))
        for weight in ((8,), (4, 8), (32,))
        for across in (False, True)
    ],
    *[
        (op, [X, *weight, (3, 3), (3, 3)], dict(half_tables=True, interleaved=interleaved))
        for op, weight in (("rope", []), ("rms_norm_rope", [(8,)]))
        for interleaved in (False, True)
    ],
    ("rope", [X, (5, 8), (5, 8)], dict(positions=torch.tensor([4, 0, 4]))),
    ("layer_norm_fp8", [X, X, (8,), (8,)], dict(group_size=4, weight_offset=1.0, eps=0.1)),
    ("rms_norm_fp8", [X], dict(power_of_two=True)),
    ("channel_norm", [X, (3,), (3,)], dict(center=False, silu=True, eps=0.1)),
    ("sandwich_rms_norm", [X, X, None, (8,)], dict(eps=0.1)),
]


@pytest.mark.parametrize(("op", "shapes", "options"), CALLS, ids=[op for op, _, _ in CALLS])
def test_the_twins_have_the_options_that_the_blocks_leave_out(op, shapes, options, device):
    tensors = [shape and torch.randn(shape, device=device) for shape in shapes]
    options = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}
    found = [getattr(ops, op)(*tensors, **options) for ops in (plain, torch.ops.normops)]
    assert_close(*tree_map(comparable, found))
