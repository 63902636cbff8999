"""Swap the norms of a Hugging Face model for the fused ones, and compare its logits."""

import argparse
from typing import Any

import torch
from torch import Tensor, nn

from .modules import LayerNorm

# How each family's RMS norm departs from the plain formula, by class name.
RMS_NORMS: dict[str, dict[str, Any]] = {
    "LlamaRMSNorm": {"round_before_weight": True},
    "T5LayerNorm": {"round_before_weight": True},
    "GemmaRMSNorm": {"weight_offset": 1.0},
}


class SwappedRMSNorm(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weight, self.options = original.weight, RMS_NORMS[type(original).__name__]
        self.eps = original.eps if hasattr(original, "eps") else original.variance_epsilon
        self.is_t5 = type(original).__name__ == "T5LayerNorm"

    def forward(self, x: Tensor) -> Tensor:
        if self.is_t5 and x.dtype != self.weight.dtype:
            # T5 rounds to its weight's dtype, never to that of x. In float16 its residual stream is float32.
            return torch.ops.normops.rms_norm(x, self.weight, self.eps, out_dtype=self.weight.dtype)
        return torch.ops.normops.rms_norm(x, self.weight, self.eps, **self.options)


def swap_norms(model: nn.Module) -> int:
    """Replace the norms in place and count them. The parameters, and so the state dict, stay the same."""
    swapped = 0
    for name, module in list(model.named_modules()):
        replacement: nn.Module
        if type(module) is nn.LayerNorm:
            replacement = LayerNorm(list(module.normalized_shape), module.eps, elementwise_affine=False)
            replacement.weight, replacement.bias = module.weight, module.bias
        elif type(module).__name__ in RMS_NORMS:
            replacement = SwappedRMSNorm(module)
        else:
            continue
        model.set_submodule(name, replacement.train(module.training))
        swapped += 1
    return swapped


def logits(model: Any, tokens: Tensor) -> Tensor:
    return model(tokens, **{"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}).logits


def main() -> None:
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="openai-community/gpt2", help="a name on the hub, or a folder"
    )
    name = parser.parse_args().model
    try:
        encodes = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
        kind = transformers.AutoModelForSeq2SeqLM if encodes else transformers.AutoModelForCausalLM
        model, tokenizer = kind.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {name}: {error}")
    model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
    text = "A fused kernel reads each value once and writes each result once."
    tokens = tokenizer(text, return_tensors="pt").input_ids.to(model.device)
    with torch.no_grad():
        before = logits(model, tokens)
        swapped = swap_norms(model)
        after = logits(model, tokens)
    if not swapped:
        parser.error(f"{name} has no norm of a known class: add its class to RMS_NORMS")
    print(f"{name} ({model.dtype}, {model.device}): swapped {swapped} norms")
    print(f"largest logit {before.abs().max():.1f}, largest difference {(after - before).abs().max():.1e}")


if __name__ == "__main__":
    main()
