"""Jagged HSTU attention."""

from types import ModuleType

from torch import Tensor

from ...library.autocast import product_dtype
from ...library.autograd import register_gradient
from ...library.kernel_op import KernelOp
from ...library.public import public_op
from ...library.sharding import Rule
from ...meta.checks import check_allocated
from ...meta.common import SymInt, allocate_gradients
from ...meta.hstu import attention as meta
from ...reference import attention as reference
from ...reference import padded_attention


def _kernels() -> ModuleType:
    from ...kernels.attention import choice

    return choice


def _is_traceable(a: meta.Forward) -> bool:
    return not _kernels().suits_hopper(a)


def _is_backward_traceable(a: meta.Backward) -> bool:
    """Where the tables' gradients go depends on the times, so Inductor would take those for written."""
    return _is_traceable(a) and not a.trains_a_table


attention = KernelOp(
    "_hstu_attention",
    meta.Forward,
    meta.Results,
    check=meta.check,
    allocate=meta.allocate,
    formula=reference.results,
    traced_formula=padded_attention.jagged_results,
    prepare=lambda a: _kernels().prepare_forward(a),
    is_traceable=_is_traceable,
    shard=Rule(("q", "k", "v"), allows=lambda a, dim: dim == 1),  # by head
)
attention_backward = KernelOp(
    "_hstu_attention_backward",
    meta.Backward,
    meta.Gradients,
    check=meta.check_backward,
    allocate=allocate_gradients,
    formula=reference.gradients,
    prepare=lambda a: _kernels().prepare_backward(a),
    is_traceable=_is_backward_traceable,
)
register_gradient(attention, attention_backward, no_gradient=meta.INTEGER_INPUTS)


def _autocast(name: str, tensor: Tensor) -> Tensor:
    """Takes any float that autocast does, such as float8."""
    dtype = product_dtype(tensor)
    if dtype == tensor.dtype:
        return tensor
    check_allocated(name, tensor)
    return tensor.to(dtype)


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
    key_ranges: Tensor | None = None,
    position_bias: Tensor | None = None,
    time_bias: Tensor | None = None,
    time_boundaries: Tensor | None = None,
    query_times: Tensor | None = None,
    key_times: Tensor | None = None,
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
        key_ranges=key_ranges,
        position_bias=position_bias,
        time_bias=time_bias,
        time_boundaries=time_boundaries,
        query_times=query_times,
        key_times=key_times,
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
    key_ranges: Tensor | None = None,
    position_bias: Tensor | None = None,
    time_bias: Tensor | None = None,
    time_boundaries: Tensor | None = None,
    query_times: Tensor | None = None,
    key_times: Tensor | None = None,
) -> Tensor:
    """Σ silu(alpha·delta_q[i]·k[j] + bias(i, j))·v[j] / S: causal `hstu_mha` for each sequence's last tokens.

    `delta_q` has equally many for each sequence. There is no backward.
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
        key_ranges=key_ranges,
        position_bias=position_bias,
        time_bias=time_bias,
        time_boundaries=time_boundaries,
        query_times=query_times,
        key_times=key_times,
        cached=True,
    )
    return attention(a).out
