"""Jagged HSTU attention."""

from torch import Tensor

from ...library.autocast import cast, matmul_dtype
from ...library.autograd import register_gradient
from ...library.family import from_kernels
from ...library.kernel_op import KernelOp
from ...library.lowering import EMBEDDED
from ...library.public import public_op
from ...library.sharding import Rule
from ...meta.common import SymInt, allocate_gradients
from ...meta.hstu import attention as meta
from ...meta.hstu.attention import DeltaKeywords, ExtraKeywords
from ...reference import attention as reference
from ...reference import padded_attention

attention = KernelOp(
    "_hstu_attention",
    meta.Forward,
    meta.Results,
    check=meta.check,
    allocate=meta.allocate,
    formula=reference.results,
    traced_formula=padded_attention.jagged_results,
    prepare=from_kernels("attention.choice.prepare_forward"),
    is_traceable=from_kernels("attention.choice.is_traceable"),
    lowering=EMBEDDED.without_onnx(),
    shard=Rule(("q", "k", "v"), allows=lambda a, dim: dim == 1),  # by head
)
attention_backward = KernelOp(
    "_hstu_attention_backward",
    meta.Backward,
    meta.Gradients,
    allocate=allocate_gradients,
    formula=reference.gradients,
    prepare=from_kernels("attention.choice.prepare_backward"),
    is_traceable=from_kernels("attention.choice.is_traceable"),
)
register_gradient(attention, attention_backward, no_gradient=meta.INTEGER_INPUTS)


def _autocast(name: str, tensor: Tensor) -> Tensor:
    """Takes any float that autocast does."""
    return cast(name, tensor, matmul_dtype(tensor), any_float=True)


@public_op("hstu_mha")
def hstu_mha(
    max_seq_len: SymInt,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    causal: bool = True,
    dropout_pr: float = 0.0,
    training: bool = True,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    *,
    min_full_attn_seq_len: int = 0,
    sort_by_length: bool = False,
    scaling_seqlen: SymInt = -1,
    **extras: ExtraKeywords,
) -> Tensor:
    """out[i] = Σ silu(alpha·q[i]·k[j] + bias(i, j))·v[j] / S, over the keys j that i may see.

    S is `scaling_seqlen` if that is positive, else `max_seq_len`. docs/hstu.md defines the mask and the bias.
    """
    if training and dropout_pr != 0:
        raise RuntimeError(f"dropout_pr must be 0 in training, got {dropout_pr}")
    a = meta.Forward(
        _autocast("q", q),
        _autocast("k", k),
        _autocast("v", v),
        seq_offsets=seq_offsets,
        num_targets=num_targets,
        alpha=alpha,
        max_seq_len=max_seq_len,
        scaling_seqlen=scaling_seqlen,
        causal=causal,
        max_attn_len=max_attn_len,
        contextual_seq_len=contextual_seq_len,
        min_full_attn_seq_len=min_full_attn_seq_len,
        **extras,
    )
    return attention(a).out


@public_op("delta_hstu_mha")
def delta_hstu_mha(
    max_seq_len: SymInt,
    alpha: float,
    delta_q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    *,
    min_full_attn_seq_len: int = 0,
    scaling_seqlen: SymInt = -1,
    **extras: DeltaKeywords,
) -> Tensor:
    """Σ silu(alpha·delta_q[i]·k[j] + bias(i, j))·v[j] / S: causal `hstu_mha` for each sequence's last tokens.

    `query_offsets` gives the rows of `delta_q` that each sequence has. Without it, all have equally many.
    """
    a = meta.Forward(
        _autocast("delta_q", delta_q),
        _autocast("k", k),
        _autocast("v", v),
        seq_offsets=seq_offsets,
        num_targets=num_targets,
        alpha=alpha,
        max_seq_len=max_seq_len,
        scaling_seqlen=scaling_seqlen,
        max_attn_len=max_attn_len,
        contextual_seq_len=contextual_seq_len,
        min_full_attn_seq_len=min_full_attn_seq_len,
        cached=True,
        **extras,
    )
    return attention(a).out
