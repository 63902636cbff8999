"""Jagged HSTU attention, a sequence at a time."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..meta.hstu.attention import Backward, Forward, Gradients, Results
from .bias import Lookup, look_up, table_gradient, time_buckets
from .rows import activate, activate_grad, arithmetic_dtype
from .sequences import lengths_and_targets, lengths_of, values_of

NEEDS_DIVISOR = "max_seq_len or scaling_seqlen must be at least 1"
TOO_MANY_QUERIES = "query_offsets must give no sequence more queries than tokens"


class Sequence(NamedTuple):
    length: int
    queries: int  # these two count its last tokens
    targets: int


class Tokens(NamedTuple):
    place: Tensor  # in the sequence
    row: Tensor  # of q or k


class Pairs(NamedTuple):
    """What the arguments say of each query and key."""

    allowed: Tensor
    lookups: dict[str, Lookup]  # by the name of each bias table that is given


def _positions(a: Forward, index: Tensor, history_end: Tensor | int) -> tuple[Tensor, Tensor | int]:
    """These tokens' positions, and the one that the targets share."""
    context = max(a.contextual_seq_len - 1, 0)
    return (index - context).clamp(min=0).clamp(max=history_end - context), history_end - context


def mask(a: Forward, queries: Tokens, j: Tensor, history_end: Tensor | int) -> Tensor:
    """That of docs/hstu.md, for a sequence whose targets start at `history_end`."""
    (pos_i, last), (pos_j, _) = [_positions(a, index, history_end) for index in (queries.place, j)]
    distance = pos_i - pos_j if a.causal else (pos_i - pos_j).abs()
    allowed = distance > 0
    if a.max_attn_len > 0:
        near = distance <= a.max_attn_len
        if a.min_full_attn_seq_len > 0:
            near = near | (pos_i >= last - a.min_full_attn_seq_len)
        allowed = allowed & near
    if a.contextual_seq_len > 0:
        allowed = allowed | ((pos_i == 0) & (pos_j < last))
    allowed = allowed | (queries.place == j)
    if a.key_ranges is not None:
        start, end = a.key_ranges[queries.row].unbind(-1)
        allowed = allowed & ((start <= j[..., None]) & (j[..., None] < end)).any(-1)
    return allowed


def pairs_of(a: Forward, queries: Tokens, keys: Tokens, history_end: Tensor | int) -> Pairs:
    lookups = {}
    if a.position_bias is not None:
        reach = a.position_bias.shape[0] // 2
        (pos_i, _), (pos_j, _) = [_positions(a, tokens.place, history_end) for tokens in (queries, keys)]
        lookups["position_bias"] = Lookup(a.position_bias, (pos_j - pos_i + reach).clamp(0, 2 * reach))
    if a.time_bias is not None:
        lookups["time_bias"] = Lookup(a.time_bias, time_buckets(a, queries.row, keys.row))
    return Pairs(mask(a, queries, keys.place, history_end), lookups)


def _scale(a: Forward) -> float:
    return 1 / (a.scaling_seqlen if a.scaling_seqlen > 0 else max(a.max_seq_len, 1))


def _check_boundaries(boundaries: Tensor) -> None:
    for index, pair in enumerate(itertools.pairwise(values_of("time_boundaries", boundaries))):
        if pair[1] < pair[0]:
            raise RuntimeError(f"time_boundaries must not decrease, got {list(pair)} at {index}")


def _sequences_of(a: Forward) -> list[Sequence]:
    lengths, targets = lengths_and_targets(a, a.k.shape[0])
    if any(lengths) and max(a.max_seq_len, a.scaling_seqlen) < 1:
        raise RuntimeError(f"{NEEDS_DIVISOR} if there are tokens, got {max(a.max_seq_len, a.scaling_seqlen)}")
    if a.query_offsets is None:
        queries = [a.q.shape[0] // len(lengths) for _ in lengths] if a.cached else lengths
    else:
        queries = lengths_of("query_offsets", a.query_offsets, a.q.shape[0])
    for index, (length, count) in enumerate(zip(lengths, queries, strict=True)):
        if length < count and a.query_offsets is not None:
            raise RuntimeError(f"{TOO_MANY_QUERIES}, got {count} for {length} at {index}")
        if length < count:
            raise RuntimeError(
                f"seq_offsets must give each sequence its {count} new tokens, got {length} at {index}"
            )
    return list(map(Sequence, lengths, queries, targets))


def _each(a: Forward, sequences: list[Sequence], *per_query: Tensor) -> Iterator[tuple[Pairs, list[Tensor]]]:
    """Each sequence's pairs, and its k, v, q and share of `per_query`, as [heads, tokens, size]."""
    if a.time_boundaries is not None:
        _check_boundaries(a.time_boundaries)

    def split(tensor: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
        return tensor[: sum(sizes)].to(arithmetic_dtype(a.q.dtype)).transpose(0, 1).split(sizes, 1)

    if not sequences:
        return
    lengths, queries = [s.length for s in sequences], [s.queries for s in sequences]
    pieces = [split(a.k, lengths), split(a.v, lengths), *[split(t, queries) for t in (a.q, *per_query)]]
    start, query_end = 0, 0
    for (length, count, targets), *tensors in zip(sequences, *pieces, strict=True):
        j, query_end = torch.arange(length, device=a.q.device), query_end + count
        i = j[length - count :, None]
        yield (
            pairs_of(a, Tokens(i, i + (query_end - length)), Tokens(j, j + start), length - targets),
            tensors,
        )
        start += length


def _join(pieces: list[Tensor], like: Tensor, size: int) -> Tensor:
    """Put the sequences' results end to end, with zeros on the padding rows of `like`."""
    padding = like.new_zeros((like.shape[0] - sum(p.shape[1] for p in pieces), like.shape[1], size))
    return torch.cat([*(piece.transpose(0, 1) for piece in pieces), padding])


def _scores(a: Forward, pairs: Pairs, q: Tensor, k: Tensor) -> Tensor:
    scores = a.alpha * q @ k.mT
    for lookup in pairs.lookups.values():
        scores = scores + look_up(lookup, scores.dtype)
    return scores


def attend_pairs(a: Forward, pairs: Pairs, k: Tensor, v: Tensor, q: Tensor) -> Tensor:
    return torch.where(pairs.allowed, activate(_scores(a, pairs, q, k), "silu"), 0) @ v


def attend(a: Forward, sequences: list[Sequence]) -> Tensor:
    pieces = [attend_pairs(a, pairs, *tensors) for pairs, tensors in _each(a, sequences)]
    return _join(pieces, a.q, a.v.shape[2]) * _scale(a)


def results(a: Forward) -> Results:
    return Results(attend(a, _sequences_of(a)))


def gradients(a: Backward) -> Gradients:
    dq, dk, dv = [], [], []
    wanted = [name for name in ("position_bias", "time_bias") if getattr(a.needs, name)]
    dtables = {
        name: a.q.new_zeros(getattr(a, name).shape, dtype=arithmetic_dtype(a.q.dtype)) for name in wanted
    }
    for pairs, (k, v, q, dout) in _each(a, _sequences_of(a), a.dout):
        allowed, scores, dout = pairs.allowed, _scores(a, pairs, q, k), dout * _scale(a)
        dscores = torch.where(allowed, activate_grad(dout @ v.mT, scores, "silu"), 0)
        for name in wanted:
            dtables[name] = dtables[name] + table_gradient(pairs.lookups[name], dscores.sum(0))
        dscores = a.alpha * dscores
        dq.append(dscores @ k)
        dk.append(dscores.mT @ q)
        dv.append(torch.where(allowed, activate(scores, "silu"), 0).mT @ dout)
    qk_size, v_size = a.q.shape[2], a.v.shape[2]
    grads = dict(q=_join(dq, a.q, qk_size), k=_join(dk, a.k, qk_size), v=_join(dv, a.v, v_size))
    if a.before_silu is not None:
        widths = [a.q.shape[1] * grads[name].shape[2] for name in a.projected]
        parts = a.before_silu.to(arithmetic_dtype(a.q.dtype)).split(widths, 1)
        for name, part in zip(a.projected, parts, strict=True):
            grads[name] = activate_grad(grads[name], part.reshape(grads[name].shape), "silu")
    sums = (
        torch.cat([grads[name].sum(0).reshape(-1) for name in a.projected]) if a.needs.gradient_sums else None
    )
    return Gradients(
        **grads,
        position_bias=dtables.get("position_bias"),
        time_bias=dtables.get("time_bias"),
        gradient_sums=sums,
    )
