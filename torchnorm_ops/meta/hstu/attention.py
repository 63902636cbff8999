"""Jagged HSTU attention."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from ..checks import (
    INDICES,
    check_at_least,
    check_at_most,
    check_dtype,
    check_offsets,
    check_operand,
    check_rank,
    check_shape,
    count_sequences,
    require,
)
from ..common import Empty, Needs, PerRow, ShapeAndDtype, SymInt, added_in, column_sums
from .bias import check_bias, check_times

MAX_HEAD_SIZE = 256
MAX_RANGES = 4  # for each query
PER_TOKEN_INPUTS = ("key_ranges", "query_times", "key_times")
INTEGER_INPUTS = ("seq_offsets", "query_offsets", "num_targets", "time_boundaries", *PER_TOKEN_INPUTS)


@dataclass(kw_only=True)
class Extras:
    """The options that every op with attention takes last. Their schemas and arguments all come from here."""

    __slots__ = ()  # so that it can be a second base of a class with slots

    key_ranges: PerRow | None = None
    position_bias: Tensor | None = None
    time_bias: Tensor | None = None
    time_boundaries: Tensor | None = None
    query_times: PerRow | None = None
    key_times: PerRow | None = None


@dataclass(kw_only=True)
class ExtrasAndQueries(Extras):
    __slots__ = ()

    query_offsets: PerRow | None = added_in((0, 6), default=None)


# The annotations of a public op's `**extras`.
ExtraKeywords = Annotated[Any, Extras]
DeltaKeywords = Annotated[Any, ExtrasAndQueries]


@dataclass(slots=True)
class Forward(ExtrasAndQueries):
    q: Tensor
    k: Tensor
    v: Tensor
    seq_offsets: PerRow
    num_targets: PerRow | None
    alpha: float
    max_seq_len: SymInt
    scaling_seqlen: SymInt = -1
    causal: bool = True
    max_attn_len: int = 0
    contextual_seq_len: int = 0
    min_full_attn_seq_len: int = 0
    cached: bool = False  # q holds each sequence's last tokens: by `query_offsets`, or else equally many


class Results(NamedTuple):
    out: Tensor


@dataclass(slots=True, kw_only=True)
class Backward(Forward):
    dout: Tensor
    needs: Needs
    # The `projected` tensors before a silu, with dense and evenly spaced rows. The gradients are then of it.
    before_silu: Tensor | None = None

    @property
    def trains_a_table(self) -> bool:
        return self.needs.position_bias or self.needs.time_bias

    @property
    def projected(self) -> str:
        """The inputs that lie side by side in a layer's projection, which has the rows of k."""
        return "vk" if self.cached else "vqk"

    @property
    def gradient_sums(self) -> ShapeAndDtype:
        """Of the gradients of the `projected` tensors, all of which must be needed too."""
        width = self.q.shape[1] * sum(getattr(self, name).shape[2] for name in self.projected)
        return column_sums(width, self.q.dtype)


class Gradients(NamedTuple):
    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    position_bias: Tensor | None
    time_bias: Tensor | None
    gradient_sums: Tensor | None


def check_head_size(name: str, size: int) -> None:
    require(
        (size >= 1) & (size <= MAX_HEAD_SIZE),
        lambda: f"{name} must be from 1 to {MAX_HEAD_SIZE}, got {size}",
    )


def _q_name(a: Forward) -> str:
    return "delta_q" if a.cached else "q"


def check_sequences(a: Any, device: torch.device) -> None:
    """Here and in the next three, `a` may be the arguments of any op that has those that it reads."""
    check_offsets("seq_offsets", a.seq_offsets, device)
    check_operand("num_targets", a.num_targets, device, INDICES)


def check_mask_and_bias(a: Any, device: torch.device) -> None:
    check_sequences(a, device)
    check_at_least("max_attn_len", a.max_attn_len, 0)
    check_at_least("contextual_seq_len", a.contextual_seq_len, 0)
    check_at_least("min_full_attn_seq_len", a.min_full_attn_seq_len, 0)
    check_operand("key_ranges", a.key_ranges, device, INDICES)
    check_bias(a, device)


def check_per_token(a: Any, queries: int, keys: int) -> None:
    if a.key_ranges is not None:
        check_rank("key_ranges", a.key_ranges, 3, "[queries, ranges, 2]")
        count = a.key_ranges.shape[1]
        require(
            (count >= 1) & (count <= MAX_RANGES),
            lambda: f"key_ranges must have from 1 to {MAX_RANGES} ranges for each query, got {count}",
        )
        check_shape("key_ranges", a.key_ranges, (queries, count, 2))
    check_times(a, queries, keys)


def batch_size(a: Any) -> int:
    batch = count_sequences("seq_offsets", a.seq_offsets)
    if a.num_targets is not None:
        check_shape("num_targets", a.num_targets, (batch,))
    return batch


def check(a: Forward) -> None:
    device = a.q.device
    check_dtype(_q_name(a), a.q.dtype)
    for name, tensor in ((_q_name(a), a.q), ("k", a.k), ("v", a.v)):
        check_rank(name, tensor, 3, "[tokens, heads, head size]")
        check_head_size(f"the head size of {name}", tensor.shape[2])
        check_operand(name, tensor, device, (a.q.dtype,))
    check_mask_and_bias(a, device)
    check_offsets("query_offsets", a.query_offsets, device)


def allocate(a: Forward, empty: Empty) -> Results:
    (queries, heads, attn_dim), hidden_dim = a.q.shape, a.v.shape[2]
    tokens = a.k.shape[0] if a.cached else queries
    check_at_least(f"the number of heads of {_q_name(a)}", heads, 1)
    check_shape("k", a.k, (tokens, heads, attn_dim))
    check_shape("v", a.v, (tokens, heads, hidden_dim))
    check_per_token(a, queries, tokens)
    batch = batch_size(a)
    if a.query_offsets is not None:
        check_shape("query_offsets", a.query_offsets, (batch + 1,))
    elif a.cached:
        require(
            queries == 0 if isinstance(batch, int) and batch == 0 else queries % batch == 0,
            lambda: (
                f"delta_q must have a multiple of the batch size, {batch}, as its rows, got {queries}: "
                "pass query_offsets if the sequences have unequally many"
            ),
        )
        check_at_most("the number of rows of delta_q", queries, "that of k", tokens)
    check_at_least("max_seq_len", a.max_seq_len, 0)
    return Results(empty((queries, heads, hidden_dim), a.q.dtype))
