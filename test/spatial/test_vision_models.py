"""The spatial norms in the place of those of diffusers and transformers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compare import cotangent
from diffusers import AutoencoderKL, UNet2DModel
from diffusers.models.autoencoders.autoencoder_kl_wan import WanRMS_norm
from diffusers.models.resnet import ResnetBlock2D
from spatial_inputs import both_formats, in_format
from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm

ops = torch.ops.normops


def assert_agree(module, theirs, ours, *inputs):
    """Ours in float32 with theirs in float64, in the result and all gradients. Both take the module."""
    for parameter in module.to(inputs[0].device).parameters():
        parameter.data += torch.randn_like(parameter) / 8
    found = []
    for function, dtype in ((ours, torch.float32), (theirs, torch.float64)):
        own, leaves = copy.deepcopy(module).to(dtype), [t.detach().to(dtype).requires_grad_() for t in inputs]
        with torch.backends.cudnn.flags(enabled=False):  # whose convolutions round to TF32
            y = function(own, *leaves)
            grads = torch.autograd.grad(y, [*leaves, *own.parameters()], cotangent(y), materialize_grads=True)
        found.append((y, torch.cat([grad.flatten() for grad in grads])))
    for got, want in zip(*found, strict=True):
        assert (got - want).norm() <= 2e-5 * want.norm()


def fused(norm, x, **options):
    return ops.group_norm(x, norm.num_groups, norm.weight, norm.bias, norm.eps, **options)


def with_our_group_norms(model):
    norms = [module for module in model.modules() if isinstance(module, torch.nn.GroupNorm)]
    assert norms
    for norm in norms:
        norm.forward = lambda x, norm=norm: fused(norm, x)
    return model


@both_formats
def test_a_resnet_block_with_its_time_modulation(last, backend):
    def ours(block, x, time):
        hidden = block.conv1(fused(block.norm1, x, silu=True))
        scale, shift = block.time_emb_proj(F.silu(time)).chunk(2, 1)
        return x + block.conv2(fused(block.norm2, hidden, scale=scale, shift=shift, silu=True))

    block = ResnetBlock2D(in_channels=40, temb_channels=16, groups=4, time_embedding_norm="scale_shift")
    x, time = torch.randn(2, 40, 6, 5, device=backend.device), torch.randn(2, 16, device=backend.device)
    assert_agree(block, ResnetBlock2D.forward, ours, in_format(x, last), time)


@both_formats
def test_a_whole_unet(last, device):
    def denoise(model, x):
        return model(x, 7).sample

    model = UNet2DModel(
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )
    x = in_format(torch.randn(2, 3, 8, 8, device=device), last)
    assert_agree(model, denoise, lambda model, x: denoise(with_our_group_norms(model), x), x)


@both_formats
def test_a_whole_vae_decoder(last, device):
    decoder = AutoencoderKL(block_out_channels=(16,), norm_num_groups=4).decoder
    latent = in_format(torch.randn(1, 4, 8, 8, device=device), last)
    assert_agree(decoder, type(decoder).forward, lambda model, x: with_our_group_norms(model)(x), latent)


@both_formats
@pytest.mark.parametrize("bias", [False, True])
def test_wans_vae_norm(bias, last, backend):
    def ours(norm, x):
        offset = norm.bias.flatten() if bias else None
        return ops.channel_norm(x, norm.gamma.flatten(), offset, 1e-24 / 96, center=False, silu=True)

    x = in_format(torch.randn(1, 96, 2, 5, 4, device=backend.device), last)
    assert_agree(WanRMS_norm(96, images=False, bias=bias), lambda norm, x: F.silu(norm(x)), ours, x)


@both_formats
def test_convnexts_norm(last, backend):
    def ours(norm, x):
        return ops.channel_norm(x, norm.weight, norm.bias, norm.eps)

    x = in_format(torch.randn(2, 96, 7, 7, device=backend.device), last)
    assert_agree(ConvNextLayerNorm(96, data_format="channels_first"), ConvNextLayerNorm.forward, ours, x)
