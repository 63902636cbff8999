"""A whole HSTU layer, whose elementwise steps are fused into neighbouring kernels.

- The input norm copies x for the output matmul to add to. Going backward it adds dout, and sums it.
- The gate applies u's silu and its gradient, which it also sums for the projection's bias.
- Attention's backward does the same for the gradients of v, q and k.
"""

from typing import Any

from torch import Tensor

from ...library.autocast import cast
from ...library.autograd import register_gradient
from ...library.kernel_op import KernelOp
from ...library.lowering import OPAQUE
from ...library.public import public_op
from ...library.seed import draw_seed
from ...meta.checks import check_probability
from ...meta.common import SymInt
from ...meta.hstu import layer as meta
from ...meta.hstu.attention import INTEGER_INPUTS
from ...meta.hstu.last_rows import Forward as LastRows
from ...meta.hstu.last_rows import LayerKeywords
from . import layer_forward, projection
from .last_rows import last_rows
from .layer_gradients import layer_backward


def _recomputed(a: meta.Forward) -> list[str]:
    return (
        ["normed_x"] * a.recompute_normed_x + ["uvqk", "silu_vqk"] * a.recompute_uvqk + ["y"] * a.recompute_y
    )


layer = KernelOp(
    "_hstu_layer",
    meta.Forward,
    meta.Results,
    check=meta.check,
    allocate=meta.allocate,
    formula=layer_forward.forward,
    prepare=layer_forward.prepare,
    lowering=OPAQUE.without_onnx(),
)
register_gradient(
    layer,
    layer_backward,
    no_gradient=(*INTEGER_INPUTS, "seed"),
    unsaved=_recomputed,
    frees_saved=True,
)


@public_op("hstu_layer")
def hstu_layer(
    x: Tensor,
    seq_offsets: Tensor,
    scaling_seqlen: SymInt,
    input_norm_weight: Tensor | None,
    input_norm_bias: Tensor | None,
    uvqk_weight: Tensor,
    uvqk_bias: Tensor | None,
    output_norm_weight: Tensor | None,
    output_norm_bias: Tensor | None,
    output_weight: Tensor,
    num_heads: int,
    attn_dim: int,
    hidden_dim: int,
    *,
    output_bias: Tensor | None = None,
    alpha: float | None = None,
    norm_eps: float = 1e-6,
    dropout_ratio: float = 0.0,
    training: bool = True,
    concat_ux: bool = True,
    group_norm: bool = False,
    silu_qkv: bool = False,
    causal: bool = True,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    min_full_attn_seq_len: int = 0,
    recompute_normed_x: bool = False,
    recompute_uvqk: bool = False,
    recompute_y: bool = False,
    seed: SymInt | None = None,
    **extras: LayerKeywords,
) -> Tensor:
    """hstu_compute_output(attn, u, x, ...) + output_bias, where `alpha=None` is attn_dim^−½ and

    u, attn = hstu_preprocess_and_attention(x, ...)

    With `query_offsets`, it has `query_rows` rows, and computes only each sequence's last ones.
    """
    check_probability("dropout_ratio", dropout_ratio)
    query_offsets, query_rows = extras.pop("query_offsets", None), extras.pop("query_rows", 0)
    if query_offsets is not None:
        extras.update(query_offsets=query_offsets, query_rows=query_rows)
    elif query_rows != 0:
        raise RuntimeError(f"query_offsets must be given with query_rows, which is {query_rows}, got None")
    a: Any = (meta.Forward if query_offsets is None else LastRows)(
        x,
        norm_weight=input_norm_weight,
        norm_bias=input_norm_bias,
        uvqk_weight=uvqk_weight,
        uvqk_bias=uvqk_bias,
        norm_eps=norm_eps,
        num_heads=num_heads,
        attn_dim=attn_dim,
        hidden_dim=hidden_dim,
        silu_qkv=silu_qkv,
        seq_offsets=seq_offsets,
        scaling_seqlen=scaling_seqlen,
        alpha=max(attn_dim, 1) ** -0.5 if alpha is None else alpha,  # the check refuses a smaller size
        output_norm_weight=output_norm_weight,
        output_norm_bias=output_norm_bias,
        output_weight=output_weight,
        output_bias=output_bias,
        p=dropout_ratio if training else 0.0,
        concat_ux=concat_ux,
        group_norm=group_norm,
        causal=causal,
        num_targets=num_targets,
        max_attn_len=max_attn_len,
        contextual_seq_len=contextual_seq_len,
        min_full_attn_seq_len=min_full_attn_seq_len,
        recompute_normed_x=recompute_normed_x,
        recompute_uvqk=recompute_uvqk,
        recompute_y=recompute_y,
        **extras,
    )
    projection.cast_weights(a)
    a.output_weight = cast("output_weight", output_weight, a.uvqk_weight.dtype)
    a.seed = draw_seed(seed, a.p, x)
    return layer(a).out if query_offsets is None else last_rows(a).out
