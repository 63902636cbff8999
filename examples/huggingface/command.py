"""Swap the norms of a Hugging Face model for the fused ones, and compare its logits."""

import argparse
from typing import Any

import torch
from torch import Tensor

from .walk import swap_and_report


def logits(model: Any, tokens: Tensor) -> Tensor:
    return model(tokens, **{"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}).logits


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="openai-community/gpt2", help="a name on the hub, or a folder"
    )
    name = parser.parse_args().model
    try:
        import transformers
    except ModuleNotFoundError as error:
        parser.error(f"{error}. This command needs transformers: pip install transformers")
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
        report = swap_and_report(model)
        after = logits(model, tokens)
    if not report.swapped:
        parser.error(f"{name} has no norm that the ops compute\n{report}".strip())
    print(f"{name} ({model.dtype}, {model.device}): swapped {len(report.swapped)} norms")
    print(f"largest logit {before.abs().max():.1f}, largest difference {(after - before).abs().max():.1e}")
    print(report)
