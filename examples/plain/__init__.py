"""The ops as one would write them without this package, with the options that the examples use.

Passed to a model in place of `torch.ops.normops`, this module makes its plain-PyTorch twin.
"""

from .float8 import layer_norm_fp8, rms_norm_fp8
from .hstu import hstu_compute_output, hstu_layer, hstu_mha, hstu_preprocess_and_attention
from .jagged import concat_2D_jagged, slice_2D_jagged, split_2D_jagged
from .losses import sampled_softmax_loss
from .mlp import gated_mlp, rms_norm_mlp
from .positions import add_position_embeddings
from .rows import (
    dropout_add_layer_norm,
    dropout_add_layer_norm_parallel_residual,
    dropout_add_layer_norm_subset,
    group_norm_mul_dropout,
    layer_norm,
    layer_norm_mul_dropout,
    rms_norm,
    swish_layer_norm,
)
from .spatial import channel_norm, group_norm
from .transformer import (
    add_modulated_layer_norm,
    add_modulated_rms_norm,
    gated_rms_norm,
    modulated_layer_norm,
    modulated_rms_norm,
    rms_norm_rope,
    rope,
    sandwich_rms_norm,
)

__all__ = [
    "add_modulated_layer_norm",
    "add_modulated_rms_norm",
    "add_position_embeddings",
    "channel_norm",
    "concat_2D_jagged",
    "dropout_add_layer_norm",
    "dropout_add_layer_norm_parallel_residual",
    "dropout_add_layer_norm_subset",
    "gated_mlp",
    "gated_rms_norm",
    "group_norm",
    "group_norm_mul_dropout",
    "hstu_compute_output",
    "hstu_layer",
    "hstu_mha",
    "hstu_preprocess_and_attention",
    "layer_norm",
    "layer_norm_fp8",
    "layer_norm_mul_dropout",
    "modulated_layer_norm",
    "modulated_rms_norm",
    "rms_norm",
    "rms_norm_fp8",
    "rms_norm_mlp",
    "rms_norm_rope",
    "rope",
    "sampled_softmax_loss",
    "sandwich_rms_norm",
    "slice_2D_jagged",
    "split_2D_jagged",
    "swish_layer_norm",
]
