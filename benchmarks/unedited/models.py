"""The libraries' own model classes, in bfloat16 with random weights.

The language models have no head, which neither our tools nor these patches of Liger's touch.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import measure
from .contenders import Built, Case

QWEN3 = dict(
    hidden_size=2048, intermediate_size=6144, num_attention_heads=16, num_key_value_heads=8, head_dim=128
)
GEMMA3 = dict(
    hidden_size=2560, intermediate_size=10240, num_attention_heads=8, num_key_value_heads=4, head_dim=256
)


def _language_model(kind: str, sizes: dict[str, int], layers: int) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(kind, vocab_size=1024, num_hidden_layers=layers, **sizes)
    return transformers.AutoModel.from_config(config, dtype=torch.bfloat16)


def qwen3(shallow: bool) -> Built:
    model, given = _language_model("qwen3", QWEN3, 2 if shallow else 28), torch.randint(1024, (2, 4096))
    return model, lambda: model(given, use_cache=False)[0]


def qwen3_prompt(shallow: bool, **options: Any) -> Built:
    model, given = _language_model("qwen3", QWEN3, 28), torch.randint(1024, (1, 8192))
    return model, lambda: model(given, use_cache=True, **options)[0]


def qwen3_prompt_with_no_mask(shallow: bool) -> Built:
    """Attention is then causal by its flag. Before torch 2.14, a compiled model builds a mask instead."""
    return qwen3_prompt(shallow, attention_mask={"full_attention": None})


def gemma3(shallow: bool) -> Built:
    model, given = _language_model("gemma3_text", GEMMA3, 4), torch.randint(1024, (8, 1024))
    return model, lambda: model(given, use_cache=False)[0]


def qwen3_decoding(shallow: bool) -> Built:
    from transformers import StaticCache

    model, token = _language_model("qwen3", QWEN3, 8), torch.randint(1024, (1, 1))
    cache = StaticCache(config=model.config, max_cache_len=1024)
    with torch.no_grad():
        model(torch.randint(1024, (1, 512)), past_key_values=cache)
    lengths = [layer.cumulative_length for layer in cache.layers]
    after_the_prompt = [length.clone() for length in lengths]

    def call() -> Tensor:
        torch._foreach_copy_(lengths, after_the_prompt)
        return model(token, past_key_values=cache)[0]

    return model, call


def _diffusion_model(kind: str, **sizes: Any) -> Any:
    import diffusers

    return getattr(diffusers, kind)(**sizes).bfloat16()


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def flux(shallow: bool) -> Built:
    """One double block and two single ones, as in the whole model's ratio, for an image of 1024×1024."""
    model = _diffusion_model("FluxTransformer2DModel", num_layers=1, num_single_layers=2)
    given = dict(hidden_states=_random(1, 4096, 64), encoder_hidden_states=_random(1, 512, 4096))
    given |= dict(pooled_projections=_random(1, 768), timestep=torch.full([1], 0.5))
    given |= dict(img_ids=torch.randint(64, (4096, 3)).float(), txt_ids=torch.zeros(512, 3))
    return model, lambda: model(**given)[0]


def vae(shallow: bool) -> Built:
    """That of Stable Diffusion XL."""
    blocks = dict(down_block_types=["DownEncoderBlock2D"] * 4, up_block_types=["UpDecoderBlock2D"] * 4)
    model = _diffusion_model(
        "AutoencoderKL", block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks
    )
    latents = _random(1, 4, 128, 128)
    return model.decoder, lambda: model.decoder(latents)


LIGER = ("Liger", "Liger with SwiGLU")
COMPILED = ("compile", "backend")
loop = measure.sustained_wall_time
CASES = [
    Case("Qwen3-1.7B, training, eager", qwen3, ("plain", "swap_norms", *LIGER, "fuse"), True, loop),
    Case(
        "Qwen3-1.7B, training, each layer compiled",
        qwen3,
        ("compile", "Liger, compile", "Liger with SwiGLU, compile", "fuse, compile", "backend"),
        True,
        loop,
        compiles_each_layer=True,
    ),
    Case(
        "Gemma 3, 4 layers, training",
        gemma3,
        ("plain", *LIGER, "fuse", "fuse, compile", *COMPILED),
        True,
        loop,
    ),
    Case("Qwen3-1.7B, a long prompt", qwen3_prompt, ("plain", *LIGER, "fuse", *COMPILED), False, loop),
    Case("Qwen3-1.7B, a long prompt, with no mask", qwen3_prompt_with_no_mask, COMPILED, False, loop),
    # Its gain is little more than the spread between rounds.
    Case("Flux, 3 blocks, inference", flux, ("plain", "fuse", *COMPILED), False, loop, rounds=9),
    Case(
        "Qwen3, 8 layers, one token, in a CUDA graph",
        qwen3_decoding,
        ("fuse, compile", *COMPILED),
        False,
        functools.partial(measure.graph_time, calls=10),
    ),
    Case("VAE, decoding 1024×1024", vae, ("plain", "fuse", *COMPILED), False, loop),
]
