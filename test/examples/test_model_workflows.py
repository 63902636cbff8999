"""What users do with a model, after `fuse` and under the compile backend."""

import copy

import pytest
import torch
from programs import torchrun
from tiny_models import Backend, OpCalls, assert_as_accurate, error, inputs_for, result_and_gradients, tiny

from examples.huggingface import fuse

NAME = "Qwen3ForCausalLM"


@pytest.fixture(params=["fuse", pytest.param("backend", marks=pytest.mark.release)])
def faster(request):
    """Applies one of the tools to a copy. At the end, it checks that the tool did something."""
    backend, calls = Backend(), OpCalls()

    def apply(model, each_layer=False):
        model = copy.deepcopy(model)
        if request.param == "fuse":
            fuse(model)
            model.register_forward_pre_hook(lambda *_: calls.__enter__() and None)
            model.register_forward_hook(lambda *_: calls.__exit__(None, None, None), always_call=True)
        elif each_layer:
            for layer in model.model.layers:
                layer.compile(backend=backend)
        else:
            model.forward = torch.compile(model.forward, backend=backend)
        return model

    apply.fused_an_mlp = lambda: any("mlp" in name.lower() for name in calls.names + backend.fused)
    yield apply
    assert calls.names or backend.fused


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_with_a_cache(cache, faster, device):
    model, prompt = tiny(NAME).to(device), torch.randint(3, 50, (2, 5), device=device)
    settings = dict(max_new_tokens=4, min_new_tokens=4, cache_implementation=cache, disable_compile=True)
    settings |= dict(attention_mask=torch.ones_like(prompt), output_logits=True, return_dict_in_generate=True)
    got, want = faster(model).generate(prompt, **settings), model.generate(prompt, **settings)
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(got.logits, want.logits)


def test_every_hidden_state(faster, device):
    model, tokens = tiny(NAME).to(device), torch.randint(50, (2, 9), device=device)
    got, want = (one(tokens, output_hidden_states=True).hidden_states for one in (faster(model), model))
    assert len(got) == 3
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("reentrant", [False, True])
# With `kernels` installed, attention sets a context variable, and Dynamo would capture no graph at all.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_checkpointing(reentrant, faster, device):
    model, tokens = tiny(NAME, use_cache=False).to(device).train(), torch.randint(50, (2, 9), device=device)
    checkpointed = faster(model, each_layer=True)
    checkpointed.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    for one in (checkpointed, model):
        one(tokens, labels=tokens).loss.backward()
    assert faster.fused_an_mlp()
    for got, want in zip(checkpointed.parameters(), model.parameters(), strict=True):
        assert error(got.grad, want.grad) < 1e-4


@pytest.mark.parametrize(
    "targets", [["q_proj", "v_proj"], ["k_proj", "up_proj"], ["down_proj"]], ids="-".join
)
def test_lora(targets, faster, device):
    import peft

    model = peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=targets, init_lora_weights=False), tiny(NAME)
    )
    model, inputs = model.to(device), inputs_for(NAME)
    assert_as_accurate(result_and_gradients(faster(model), inputs), model, inputs)
    assert faster.fused_an_mlp() == (targets[0] == "q_proj")


def test_lora_that_arrives_after_fuse_and_is_then_merged():
    import peft

    original, tokens = tiny(NAME), torch.randint(50, (2, 9))
    fuse(fused := copy.deepcopy(original))
    models = []
    for model in (fused, original):
        torch.manual_seed(1)
        models.append(
            peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        )
    want = models[1](tokens).logits
    torch.testing.assert_close(models[0](tokens).logits, want)
    with OpCalls() as calls:
        torch.testing.assert_close(models[0].merge_and_unload()(tokens).logits, want)
    assert calls.names["rms_norm_mlp"] == 2


def test_saving_and_loading(faster, device, tmp_path):
    model, tokens = tiny(NAME).to(device), torch.randint(50, (2, 9), device=device)
    ours = faster(tiny(NAME).to(device))
    ours.load_state_dict(model.state_dict())
    torch.testing.assert_close(ours(tokens).logits, model(tokens).logits)
    ours.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path).to(device)
    assert loaded.config.architectures == [NAME]
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("name", [NAME, "FluxTransformer2DModel", "UNet2DConditionModel"])
def test_a_fused_model_survives_torch_save(name, tmp_path):
    model, inputs, found = tiny(name), inputs_for(name), []
    fuse(model)
    torch.save(model, tmp_path / "model.pt")
    for one in (model, torch.load(tmp_path / "model.pt", weights_only=False), copy.deepcopy(model)):
        with OpCalls() as calls:
            found.append((one(**inputs)[0], calls.names))
    assert all(torch.equal(out, found[0][0]) and ops == found[0][1] for out, ops in found)


def test_a_fused_model_with_offloaded_layers(device, tmp_path):
    original, tokens = tiny(NAME), torch.randint(50, (2, 9), device=device)
    original.save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "lm_head"], device)
    places |= dict.fromkeys(["model.layers.1", "model.norm"], "disk")
    model = type(original).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offloaded")
    assert "offloaded" in fuse(model).left["model.layers.1.mlp"]
    torch.testing.assert_close(model(tokens).logits, original.to(device)(tokens).logits)


@pytest.mark.release
def test_fsdp2(device):
    ranks = min(torch.cuda.device_count(), 2) if device == "cuda" else 2
    assert torchrun(ranks, "test/support/sharded_models.py", device).count("checked") == ranks


@pytest.mark.release
def test_smollm2_generates_the_same_tokens(faster, device):
    """In float32, where no two candidates are as close as a rounding."""
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    prompt = transformers.AutoTokenizer.from_pretrained(name)(
        "The three largest planets are", return_tensors="pt"
    )
    settings = dict(prompt.to(device), max_new_tokens=24, do_sample=False)
    assert torch.equal(faster(model).generate(**settings), model.generate(**settings))
    assert faster.fused_an_mlp()


def test_a_fused_layer_is_still_checkpointed():
    model, tokens, calls = tiny(NAME, use_cache=False).train(), torch.randint(50, (2, 9)), []
    fuse(model)
    model.gradient_checkpointing_enable()
    model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: calls.append(1))
    model(tokens, labels=tokens).loss.backward()
    assert len(calls) == 2
