"""Jagged HSTU attention."""

from dataclasses import dataclass

from torch import Tensor

from .checks import INDICES, check_at_least, check_dtype, check_operand, check_rank, require
from .common import Results, SymInt, empty_gradients

MAX_HEAD_SIZE = 256


@dataclass(slots=True)
class Forward:
    q: Tensor
    k: Tensor
    v: Tensor
    seq_offsets: Tensor
    num_targets: Tensor | None
    alpha: float
    max_seq_len: SymInt
    scaling_seqlen: SymInt
    causal: bool
    max_attn_len: int
    contextual_seq_len: int
    min_full_attn_seq_len: int
    cached: bool  # q holds only the last few tokens of each sequence

    @property
    def lead(self) -> Tensor:
        return self.q


@dataclass(slots=True)
class Backward(Forward):
    dout: Tensor
    needs: list[bool]


def check_head_size(name: str, size: int) -> None:
    require(
        (size >= 1) & (size <= MAX_HEAD_SIZE),
        lambda: f"{name} must be from 1 to {MAX_HEAD_SIZE}, got {size}",
    )


def _check(a: Forward) -> None:
    q, device, q_name = a.q, a.q.device, "delta_q" if a.cached else "q"
    check_dtype(q_name, q.dtype)
    for name, tensor in ((q_name, q), ("k", a.k), ("v", a.v)):
        check_rank(name, tensor, 3, "[tokens, heads, head size]")
        check_head_size(f"the head size of {name}", tensor.shape[2])
    queries, heads, attn_dim = q.shape
    check_at_least(f"the number of heads of {q_name}", heads, 1)
    tokens = a.k.shape[0] if a.cached else queries
    check_operand("k", a.k, (tokens, heads, attn_dim), device, (q.dtype,))
    check_operand("v", a.v, (tokens, heads, a.v.shape[2]), device, (q.dtype,))

    check_rank("seq_offsets", a.seq_offsets, 1, "[batch + 1]")
    batch = a.seq_offsets.shape[0] - 1
    check_at_least("the length of seq_offsets", batch + 1, 1)
    check_operand("seq_offsets", a.seq_offsets, (batch + 1,), device, INDICES)
    if a.num_targets is not None:
        check_operand("num_targets", a.num_targets, (batch,), device, INDICES)
    if a.cached:
        require(
            queries == 0 if isinstance(batch, int) and batch == 0 else queries % batch == 0,
            lambda: f"delta_q must have a multiple of the batch size, {batch}, as its rows, got {queries}",
        )
    check_at_least("max_seq_len", a.max_seq_len, 1)
    check_at_least("max_attn_len", a.max_attn_len, 0)
    check_at_least("contextual_seq_len", a.contextual_seq_len, 0)
    check_at_least("min_full_attn_seq_len", a.min_full_attn_seq_len, 0)


def forward(a: Forward) -> Results:
    _check(a)
    return (a.q.new_empty((*a.q.shape[:2], a.v.shape[2])),)


def backward(a: Backward) -> Results:
    if a.cached:
        raise RuntimeError("delta_hstu_mha serves inference and has no backward: call it under no_grad")
    return empty_gradients((a.q, a.k, a.v), a.needs)
