"""Small models of transformers and diffusers with random weights, and comparing two versions of one."""

import contextlib
import copy
from collections import Counter

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from examples.backend.rewrite import rewrite


def randomized(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


class OpCalls(TorchFunctionMode):
    """Counts the calls of our ops, since a swapped norm that ran its old code would pass any comparison."""

    def __init__(self):
        super().__init__()
        self.names = Counter()

    @property
    def count(self):
        return self.names.total()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if str(function).startswith("normops."):
            self.names[str(function).split(".")[1]] += 1
        return function(*args, **kwargs or {})


def fused(module, *args, calls=1, **kwargs):
    with OpCalls() as seen:
        out = module(*args, **kwargs)
    assert seen.count == calls
    return out


def error(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    return (got.double() - want.double()).norm() / want.double().norm()


TINY = dict(vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2)
TINY |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
HEADS = TINY | dict(num_key_value_heads=1, head_dim=16)
# Every token takes every expert, or a last bit could change the route.
EXPERTS = dict(num_experts_per_tok=2, experts_implementation="eager")
VISION = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
IMAGE_TOKEN = 50

# The sizes, and the number of norms.
LANGUAGE_MODELS = {
    "GPT2LMHeadModel": (dict(vocab_size=50, n_embd=32, n_layer=2, n_head=2), 5),
    "T5ForConditionalGeneration": (
        dict(vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=2),
        12,
    ),
    "BertForMaskedLM": (TINY, 6),
    "LlamaForCausalLM": (TINY, 5),
    "GemmaForCausalLM": (HEADS, 5),
    "Qwen3ForCausalLM": (HEADS, 9),
    "Olmo2ForCausalLM": (TINY, 9),
    "GptOssForCausalLM": (HEADS | EXPERTS | dict(num_local_experts=2), 5),
    "Mamba2ForCausalLM": (
        dict(vocab_size=50, hidden_size=32, num_hidden_layers=2, num_heads=4, head_dim=16)
        | dict(n_groups=2, state_size=8, chunk_size=4),
        5,
    ),
    "Qwen3NextForCausalLM": (
        HEADS
        | EXPERTS
        | dict(layer_types=["linear_attention", "full_attention"], num_experts=2)
        | dict(moe_intermediate_size=16, shared_expert_intermediate_size=16)
        | dict(
            linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2
        ),
        8,
    ),
    "DeepseekV3ForCausalLM": (
        TINY
        | EXPERTS
        | dict(n_routed_experts=2, n_group=1, topk_group=1, first_k_dense_replace=1, moe_intermediate_size=16)
        | dict(num_key_value_heads=2, q_lora_rank=24, kv_lora_rank=16)
        | dict(qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=8),
        9,
    ),
    "Gemma3ForConditionalGeneration": (
        dict(text_config=HEADS | dict(vocab_size=51), vision_config=VISION | dict(image_size=8, patch_size=2))
        | dict(mm_tokens_per_image=4, image_token_index=IMAGE_TOKEN),
        18,
    ),
}
DIFFUSION_MODELS = {
    "DiTTransformer2DModel": (
        dict(
            num_attention_heads=2, attention_head_dim=16, num_layers=2, sample_size=8, num_embeds_ada_norm=10
        ),
        5,
    ),
    "FluxTransformer2DModel": (
        dict(num_attention_heads=2, attention_head_dim=16, num_layers=1, num_single_layers=1, in_channels=4)
        | dict(joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(4, 6, 6)),
        12,
    ),
}
MODELS = LANGUAGE_MODELS | DIFFUSION_MODELS

# These are for the fusions that go beyond `swap_norms`.
BLOCKS = dict(block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4)
UNET = BLOCKS | dict(cross_attention_dim=8, attention_head_dim=2)
UNET |= dict(down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2)
SIZES = {name: sizes for name, (sizes, _) in MODELS.items()} | {
    "Gemma3ForCausalLM": HEADS,
    "Phi3ForCausalLM": TINY,
    "GlmForCausalLM": HEADS,
    "ConvNextModel": dict(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], layer_scale_init_value=1.0),
    "WanTransformer3DModel": dict(num_attention_heads=2, attention_head_dim=12, num_layers=2, ffn_dim=32)
    | dict(in_channels=4, out_channels=4, text_dim=8, freq_dim=8, rope_max_seq_len=16),
    "UNet2DConditionModel": UNET | dict(resnet_time_scale_shift="scale_shift"),
    "AutoencoderKL": BLOCKS
    | dict(down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2),
    "AutoencoderKLWan": dict(base_dim=6, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
}


def tiny(name, **changes):
    import diffusers
    import transformers

    sizes = copy.deepcopy(SIZES[name]) | changes
    if kind := getattr(transformers, name, None):
        model = kind(kind.config_class(**sizes))
    else:
        model = getattr(diffusers, name)(**sizes)
    for module in model.modules():
        if "Norm" in type(module).__name__ and not list(module.children()):
            randomized(module)
    for parameter in model.parameters():
        if not parameter.any():  # such as Gemma 3's projection of the image, which would hide the image
            nn.init.normal_(parameter, std=0.02)
    return model.eval()


def inputs_for(name):
    tokens, steps = torch.randint(3, 50, (2, 9)), torch.tensor([3, 7])
    if name == "DiTTransformer2DModel":
        return dict(hidden_states=torch.randn(2, 4, 8, 8), timestep=steps, class_labels=steps)
    if name == "FluxTransformer2DModel":
        image = dict(hidden_states=torch.randn(2, 9, 4), img_ids=torch.rand(9, 3), timestep=steps / 8)
        text = dict(encoder_hidden_states=torch.randn(2, 5, 8), txt_ids=torch.zeros(5, 3))
        return image | text | dict(pooled_projections=torch.randn(2, 8))
    if name in ("WanTransformer3DModel", "UNet2DConditionModel"):
        latents = (
            {"hidden_states": torch.randn(2, 4, 3, 4, 6)}
            if "Wan" in name
            else {"sample": torch.randn(2, 4, 6, 10)}
        )
        return latents | dict(timestep=steps, encoder_hidden_states=torch.randn(2, 5, 8))
    if name.startswith("AutoencoderKL"):
        return dict(sample=torch.randn(2, 3, *[5] * ("Wan" in name), 16, 24))
    if name == "ConvNextModel":
        return dict(pixel_values=torch.randn(2, 3, 16, 24))
    if name == "Gemma3ForConditionalGeneration":
        tokens[:, 1:5] = IMAGE_TOKEN
        return dict(input_ids=tokens, pixel_values=torch.randn(2, 3, 8, 8))
    return dict(input_ids=tokens) | (dict(decoder_input_ids=tokens) if name.startswith("T5") else {})


@contextlib.contextmanager
def without_cudnn_attention():
    """On torch 2.11, its backward is wrong if an earlier one of that shape had a gradient with other strides.

    Flux has such a pair, swapped or not.
    """
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


@without_cudnn_attention()
def result_and_gradients(model, inputs, call=None):
    like = next(model.parameters())
    out = (model if call is None else call)(
        **{name: x.to(like) if x.is_floating_point() else x.to(like.device) for name, x in inputs.items()}
    )[0]
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    grads = torch.autograd.grad(
        out, [p for p in model.parameters() if p.requires_grad], dout, materialize_grads=True
    )
    return out, torch.cat([grad.flatten() for grad in grads])


def assert_as_accurate(ours, original, inputs):
    """Beside float64, ours may be twice as far off as the model's own code."""
    theirs = result_and_gradients(original, inputs)
    exact = result_and_gradients(copy.deepcopy(original).double(), inputs)
    for got, eager, want in zip(ours, theirs, exact, strict=True):
        assert got.dtype == eager.dtype
        assert (got - want).norm() <= 2 * (eager - want).norm() + 1e-6 * want.norm()


class Backend:
    """Takes every match, and counts them. On the CPU it leaves out Inductor, which is slow there."""

    def __init__(self, on_cpu="aot_eager", on_gpu="inductor"):
        self.on_cpu, self.on_gpu, self.fused = on_cpu, on_gpu, Counter()

    def __call__(self, graph, inputs):
        found = rewrite(graph, everywhere=True)
        graph.graph.lint()
        on_gpu = any(torch.is_tensor(value) and value.is_cuda for value in inputs)
        compiled = torch._dynamo.lookup_backend(self.on_gpu if on_gpu else self.on_cpu)(graph, inputs)
        self.fused += found  # only now, since the line above may restart the trace
        return compiled
