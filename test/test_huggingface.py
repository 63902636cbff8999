"""Swapping the norms of Hugging Face models."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from examples import huggingface


def randomized(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


TINY = dict(vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2)
MODELS = {
    "GPT2LMHeadModel": (dict(vocab_size=50, n_embd=32, n_layer=2, n_head=2), 5),
    "T5ForConditionalGeneration": (
        dict(vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=2),
        12,
    ),
    "LlamaForCausalLM": (TINY, 5),
    "GemmaForCausalLM": (TINY | dict(num_key_value_heads=1, head_dim=16), 5),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_swapping_a_hugging_face_models_norms(name, dtype, device):
    import transformers

    kind, (sizes, norms) = getattr(transformers, name), MODELS[name]
    original, tokens = (
        kind(kind.config_class(**sizes)).to(device, dtype).eval(),
        torch.randint(50, (2, 9), device=device),
    )
    for module in original.modules():
        if "Norm" in type(module).__name__:
            randomized(module)
    swapped = copy.deepcopy(original)
    assert huggingface.swap_norms(swapped) == norms
    assert list(swapped.state_dict()) == list(original.state_dict())

    def logits_and_gradients(model):
        logits = huggingface.logits(model, tokens)
        grads = torch.autograd.grad(F.cross_entropy(logits.mT, tokens), list(model.parameters()))
        return logits, torch.cat([grad.flatten() for grad in grads])

    exact = logits_and_gradients(copy.deepcopy(original).double())
    for got, eager, want in zip(
        logits_and_gradients(swapped), logits_and_gradients(original), exact, strict=True
    ):
        assert (got - want).norm() <= 2 * (eager - want).norm() + 1e-6 * want.norm()


def test_t5_rounds_to_its_weights_dtype_and_not_to_that_of_x(device):
    from transformers.models.t5.modeling_t5 import T5LayerNorm

    original, x = randomized(T5LayerNorm(32)).to(device), torch.randn(4, 32, device=device)
    swapped = huggingface.SwappedRMSNorm(original)
    torch.testing.assert_close(swapped(x.bfloat16()), original(x.bfloat16()))
    original.half()
    torch.testing.assert_close(swapped(x), original(x))
