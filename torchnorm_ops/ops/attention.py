"""Jagged HSTU attention."""

from torch import Tensor

from ..library.autocast import product_dtype
from ..library.autograd import register_gradient
from ..library.kernel_op import KernelOp
from ..library.public import public_op
from ..library.sharding import Rule
from ..meta import attention as meta
from ..meta.common import SymInt

_BY_HEAD = Rule(("q", "k", "v"), lambda a, dim: dim == 1)

forward = KernelOp("_hstu_attention", meta.Forward, "Tensor", "attention.forward", _BY_HEAD)
backward = KernelOp(
    "_hstu_attention_backward", meta.Backward, "(Tensor? dq, Tensor? dk, Tensor? dv)", "attention.backward"
)
register_gradient(forward, backward)


def _autocast(*tensors: Tensor) -> list[Tensor]:
    return [tensor.to(product_dtype(tensor)) for tensor in tensors]


@public_op("hstu_mha")
def hstu_mha(
    max_seq_len: SymInt, alpha: float, q: Tensor, k: Tensor, v: Tensor, seq_offsets: Tensor,
    causal: bool = True, dropout_pr: float = 0.0, training: bool = True, num_targets: Tensor | None = None,
    max_attn_len: int = 0, contextual_seq_len: int = 0, *, min_full_attn_seq_len: int = 0,
    sort_by_length: bool = False, scaling_seqlen: SymInt = -1,
) -> Tensor | None:  # fmt: skip
    if training and dropout_pr != 0:
        raise RuntimeError(f"dropout_pr must be 0 in training, got {dropout_pr}")
    return forward(
        *_autocast(q, k, v), seq_offsets, num_targets, alpha, max_seq_len, scaling_seqlen, causal,
        max_attn_len, contextual_seq_len, min_full_attn_seq_len, False,
    )[0]  # fmt: skip


@public_op("delta_hstu_mha")
def delta_hstu_mha(
    max_seq_len: SymInt, alpha: float, delta_q: Tensor, k: Tensor, v: Tensor, seq_offsets: Tensor,
    num_targets: Tensor | None = None, max_attn_len: int = 0, contextual_seq_len: int = 0, *,
    min_full_attn_seq_len: int = 0, scaling_seqlen: SymInt = -1,
) -> Tensor | None:  # fmt: skip
    return forward(
        *_autocast(delta_q, k, v), seq_offsets, num_targets, alpha, max_seq_len, scaling_seqlen, True,
        max_attn_len, contextual_seq_len, min_full_attn_seq_len, True,
    )[0]  # fmt: skip
