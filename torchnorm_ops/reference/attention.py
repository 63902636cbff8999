"""Jagged HSTU attention, a sequence at a time."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import internals
from ..meta.hstu.attention import Backward, Forward, Gradients, Results
from .rows import activate, activate_grad, arithmetic_dtype, sum_rows


def _allowed(a: Forward, i: Tensor, j: Tensor, history_end: Tensor | int) -> Tensor:
    """The mask of docs/hstu.md, for queries i and keys j of a sequence whose targets start there."""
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
    return allowed | (i == j)


def _scale(a: Forward) -> float:
    return 1 / (a.scaling_seqlen if a.scaling_seqlen > 0 else a.max_seq_len)


def _values(name: str, tensor: Tensor) -> list[int]:
    if internals.is_traced(tensor):
        raise RuntimeError(
            f"{name} must have values under torch.func or forward-mode AD, got a traced tensor: "
            "transform HSTU attention outside torch.compile"
        )
    if internals.is_vmapped(tensor):
        raise RuntimeError(f"{name} must be the same for the whole of a vmap, got a mapped tensor")
    return tensor.tolist()


def _sequences(a: Forward, *per_query: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each sequence's mask, then its k, v, q and share of `per_query`, as [heads, tokens, size]."""
    offsets = _values("seq_offsets", a.seq_offsets)
    lengths = [end - start for start, end in itertools.pairwise(offsets)]
    targets = [0] * len(lengths) if a.num_targets is None else _values("num_targets", a.num_targets)
    queries = [a.q.shape[0] // len(lengths) for _ in lengths] if a.cached else lengths
    if offsets[0] != 0:
        raise RuntimeError(f"seq_offsets must start at 0, got {offsets[0]}")
    if offsets[-1] > a.k.shape[0]:
        raise RuntimeError(f"seq_offsets must end within the {a.k.shape[0]} tokens, got {offsets[-1]}")
    for index, (length, count, target) in enumerate(zip(lengths, queries, targets, strict=True)):
        if length < 0:
            raise RuntimeError(f"seq_offsets must not decrease, got {offsets[index : index + 2]} at {index}")
        if length < count:
            raise RuntimeError(
                f"seq_offsets must give each sequence its {count} new tokens, got {length} at {index}"
            )
        if target < 0:
            raise RuntimeError(f"num_targets must be at least 0, got {target} at {index}")

    def split(tensor: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
        return tensor[: sum(sizes)].to(arithmetic_dtype(a.q.dtype)).transpose(0, 1).split(sizes, 1)

    if not lengths:
        return
    pieces = [split(a.k, lengths), split(a.v, lengths), *[split(t, queries) for t in (a.q, *per_query)]]
    for length, count, target, *tensors in zip(lengths, queries, targets, *pieces, strict=True):
        keys = torch.arange(length, device=a.q.device)
        yield _allowed(a, keys[length - count :, None], keys, length - target), *tensors


def _join(pieces: list[Tensor], like: Tensor, size: int) -> Tensor:
    """Put the sequences' results end to end, with zeros on the padding rows of `like`."""
    padding = like.new_zeros((like.shape[0] - sum(p.shape[1] for p in pieces), like.shape[1], size))
    return torch.cat([*(piece.transpose(0, 1) for piece in pieces), padding])


def _attend(a: Forward, allowed: Tensor, k: Tensor, v: Tensor, q: Tensor) -> Tensor:
    return torch.where(allowed, activate(a.alpha * q @ k.mT, "silu"), 0) @ v


def results(a: Forward) -> Results:
    if internals.is_traced(a.q) and internals.building_aot_package():
        return Results(_padded_forward(a))
    pieces = [_attend(a, *sequence) for sequence in _sequences(a)]
    return Results(_join(pieces, a.q, a.v.shape[2]) * _scale(a))


def gradients(a: Backward) -> Gradients:
    dq, dk, dv = [], [], []
    for allowed, k, v, q, dout in _sequences(a, a.dout):
        scores, dout = a.alpha * q @ k.mT, dout * _scale(a)
        dscores = torch.where(allowed, a.alpha * activate_grad(dout @ v.mT, scores, "silu"), 0)
        dq.append(dscores @ k)
        dk.append(dscores.mT @ q)
        dv.append(torch.where(allowed, activate(scores, "silu"), 0).mT @ dout)
    vqk = [_join(grad, x, x.shape[2]) for grad, x in ((dv, a.v), (dq, a.q), (dk, a.k))]
    if a.before_silu is not None:
        parts = a.before_silu.to(arithmetic_dtype(a.q.dtype)).split([t.shape[1] * t.shape[2] for t in vqk], 1)
        vqk = [activate_grad(grad, z.reshape(grad.shape), "silu") for grad, z in zip(vqk, parts, strict=True)]
    sums = torch.cat([sum_rows(grad.flatten(1)) for grad in vqk]) if a.needs.gradient_sums else None
    return Gradients(v=vqk[0], q=vqk[1], k=vqk[2], gradient_sums=sums)


def _padded_forward(a: Forward) -> Tensor:
    """For a graph of ATen ops, which cannot loop over the batch: pads to the longest sequence."""
    dtype, device = arithmetic_dtype(a.q.dtype), a.q.device
    starts, lengths = a.seq_offsets[:-1, None].long(), a.seq_offsets.diff()[:, None].long()
    # Broadcasting treats sizes 0 and 1 apart, so the compiler has to know that this is neither.
    longest = torch.nn.functional.pad(lengths, (0, 0, 0, 1), value=2).max().item()
    internals.check(longest >= 2)
    j = torch.arange(longest, device=device)
    key_rows = torch.where(j < lengths, starts + j + 1, 0)  # 1-based: row 0 will be all zeros
    i, query_rows = j.expand_as(key_rows), key_rows
    if a.cached:
        query_rows = torch.arange(1, a.q.shape[0] + 1, device=device).view(lengths.shape[0], -1)
        i = lengths - query_rows.shape[1] + torch.arange(query_rows.shape[1], device=device)

    def padded(tensor: Tensor, rows: Tensor) -> Tensor:
        return torch.nn.functional.pad(tensor.to(dtype), (0, 0, 0, 0, 1, 0))[rows].transpose(1, 2)

    history_end = lengths if a.num_targets is None else lengths - a.num_targets[:, None]
    allowed = _allowed(a, i[..., None], j, history_end[..., None])[:, None]
    out = _attend(a, allowed, padded(a.k, key_rows), padded(a.v, key_rows), padded(a.q, query_rows))
    jagged = out.new_zeros((a.q.shape[0] + 1, *a.v.shape[1:])).index_put([query_rows], out.transpose(1, 2))
    scaling = jagged.new_full((), a.scaling_seqlen)
    return jagged[1:] / torch.where(scaling > 0, scaling, jagged.new_full((), a.max_seq_len))
