"""Jagged HSTU attention, a sequence at a time."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import internals
from ..meta.hstu.attention import PER_TOKEN_INPUTS, Backward, Forward, Gradients, Results
from .bias import Lookup, look_up, table_gradient, time_buckets
from .rows import activate, activate_grad, arithmetic_dtype, sum_rows
from .sequences import lengths_and_targets, values_of


class Sequence(NamedTuple):
    length: int
    queries: int  # these two count its last tokens
    targets: int


class Tokens(NamedTuple):
    place: Tensor  # in the sequence
    row: Tensor  # of q or k


class _Pairs(NamedTuple):
    """What the arguments say of each query and key."""

    allowed: Tensor
    lookups: dict[str, Lookup]  # by the name of each bias table that is given


def _pairs(a: Forward, queries: Tokens, keys: Tokens, history_end: Tensor | int) -> _Pairs:
    """The mask and the bias of docs/hstu.md, for a sequence whose targets start at `history_end`."""
    i, j = queries.place, keys.place
    context = max(a.contextual_seq_len - 1, 0)
    last = history_end - context
    pos_i, pos_j = [(index - context).clamp(min=0).clamp(max=last) for index in (i, j)]
    distance = pos_i - pos_j if a.causal else (pos_i - pos_j).abs()
    allowed = distance > 0
    if a.max_attn_len > 0:
        near = distance <= a.max_attn_len
        if a.min_full_attn_seq_len > 0:
            near = near | (pos_i >= last - a.min_full_attn_seq_len)
        allowed = allowed & near
    if a.contextual_seq_len > 0:
        allowed = allowed | ((pos_i == 0) & (pos_j < last))
    allowed = allowed | (i == j)
    if a.key_ranges is not None:
        start, end = a.key_ranges[queries.row].unbind(-1)
        allowed = allowed & ((start <= j[..., None]) & (j[..., None] < end)).any(-1)
    lookups = {}
    if a.position_bias is not None:
        reach = a.position_bias.shape[0] // 2
        lookups["position_bias"] = Lookup(a.position_bias, (pos_j - pos_i + reach).clamp(0, 2 * reach))
    if a.time_bias is not None:
        lookups["time_bias"] = Lookup(a.time_bias, time_buckets(a, queries.row, keys.row))
    return _Pairs(allowed, lookups)


def _scale(a: Forward) -> float:
    return 1 / (a.scaling_seqlen if a.scaling_seqlen > 0 else a.max_seq_len)


def _check_boundaries(boundaries: Tensor) -> None:
    for index, pair in enumerate(itertools.pairwise(values_of("time_boundaries", boundaries))):
        if pair[1] < pair[0]:
            raise RuntimeError(f"time_boundaries must not decrease, got {list(pair)} at {index}")


def _sequences_of(a: Forward) -> list[Sequence]:
    lengths, targets = lengths_and_targets(a, a.k.shape[0])
    queries = [a.q.shape[0] // len(lengths) for _ in lengths] if a.cached else lengths
    for index, (length, count) in enumerate(zip(lengths, queries, strict=True)):
        if length < count:
            raise RuntimeError(
                f"seq_offsets must give each sequence its {count} new tokens, got {length} at {index}"
            )
    return list(map(Sequence, lengths, queries, targets))


def _each(a: Forward, sequences: list[Sequence], *per_query: Tensor) -> Iterator[tuple[_Pairs, list[Tensor]]]:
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
        yield _pairs(a, Tokens(i, i + (query_end - length)), Tokens(j, j + start), length - targets), tensors
        start += length


def _join(pieces: list[Tensor], like: Tensor, size: int) -> Tensor:
    """Put the sequences' results end to end, with zeros on the padding rows of `like`."""
    padding = like.new_zeros((like.shape[0] - sum(p.shape[1] for p in pieces), like.shape[1], size))
    return torch.cat([*(piece.transpose(0, 1) for piece in pieces), padding])


def _scores(a: Forward, pairs: _Pairs, q: Tensor, k: Tensor) -> Tensor:
    scores = a.alpha * q @ k.mT
    for lookup in pairs.lookups.values():
        scores = scores + look_up(lookup, scores.dtype)
    return scores


def _attend(a: Forward, pairs: _Pairs, k: Tensor, v: Tensor, q: Tensor) -> Tensor:
    return torch.where(pairs.allowed, activate(_scores(a, pairs, q, k), "silu"), 0) @ v


def attend(a: Forward, sequences: list[Sequence]) -> Tensor:
    pieces = [_attend(a, pairs, *tensors) for pairs, tensors in _each(a, sequences)]
    return _join(pieces, a.q, a.v.shape[2]) * _scale(a)


def results(a: Forward) -> Results:
    if internals.is_traced(a.q) and internals.building_aot_package():
        return Results(_padded_forward(a))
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
    vqk = [_join(grad, x, x.shape[2]) for grad, x in ((dv, a.v), (dq, a.q), (dk, a.k))]
    if a.before_silu is not None:
        parts = a.before_silu.to(arithmetic_dtype(a.q.dtype)).split([t.shape[1] * t.shape[2] for t in vqk], 1)
        vqk = [activate_grad(grad, z.reshape(grad.shape), "silu") for grad, z in zip(vqk, parts, strict=True)]
    sums = torch.cat([sum_rows(grad.flatten(1)) for grad in vqk]) if a.needs.gradient_sums else None
    return Gradients(
        v=vqk[0],
        q=vqk[1],
        k=vqk[2],
        position_bias=dtables.get("position_bias"),
        time_bias=dtables.get("time_bias"),
        gradient_sums=sums,
    )


def _with_zero_row(tensor: Tensor) -> Tensor:
    return torch.nn.functional.pad(tensor, (0, 0) * (tensor.dim() - 1) + (1, 0))


def up_to_longest(lengths: Tensor) -> Tensor:
    # Broadcasting treats sizes 0 and 1 apart, so the compiler has to know that this is neither.
    longest = torch.nn.functional.pad(lengths, (0, 0, 0, 1), value=2).max().item()
    internals.check(longest >= 2)
    return torch.arange(longest, device=lengths.device)


def attend_padded(a: Forward, queries: Tokens, keys: Tokens, history_end: Tensor) -> Tensor:
    """For a graph of ATen ops, which cannot loop over the batch, and so gives each sequence a padded row.

    The tokens' rows count from 1, and are 0 for the padding.
    """

    def padded(tensor: Tensor, rows: Tensor) -> Tensor:
        return _with_zero_row(tensor.to(arithmetic_dtype(a.q.dtype)))[rows].transpose(1, 2)

    per_token = {name: getattr(a, name) for name in PER_TOKEN_INPUTS}
    one_based: dict[str, Any] = {name: _with_zero_row(t) for name, t in per_token.items() if t is not None}
    pairs = _pairs(
        dataclasses.replace(a, **one_based),
        Tokens(queries.place[:, None, :, None], queries.row[:, None, :, None]),
        Tokens(keys.place, keys.row[:, None, None]),
        history_end[..., None, None],
    )
    out = _attend(a, pairs, padded(a.k, keys.row), padded(a.v, keys.row), padded(a.q, queries.row))
    jagged = out.new_zeros((a.q.shape[0] + 1, *a.v.shape[1:])).index_put([queries.row], out.transpose(1, 2))
    scaling = jagged.new_full((), a.scaling_seqlen)
    return jagged[1:] / torch.where(scaling > 0, scaling, jagged.new_full((), a.max_seq_len))


def _padded_forward(a: Forward) -> Tensor:
    starts, lengths = a.seq_offsets[:-1, None].long(), a.seq_offsets.diff()[:, None].long()
    j = up_to_longest(lengths)
    keys = Tokens(j, torch.where(j < lengths, starts + j + 1, 0))
    queries = Tokens(j.expand_as(keys.row), keys.row)
    if a.cached:
        rows = torch.arange(1, a.q.shape[0] + 1, device=j.device).view(lengths.shape[0], -1)
        queries = Tokens(lengths - rows.shape[1] + torch.arange(rows.shape[1], device=j.device), rows)
    history_end = lengths if a.num_targets is None else lengths - a.num_targets[:, None]
    return attend_padded(a, queries, keys, history_end)
