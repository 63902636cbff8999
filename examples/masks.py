"""Two attention masks as `key_ranges`, built on the device with no host synchronization.

Each result is int32 [tokens, 2, 2]. `tokens` counts the rows of q, and padding rows get empty ranges.
Build it once for a batch, and give it to every layer. With a cache, `seq_offsets`, `tokens` and `num_targets`
cover only the new tokens, and `cache_lengths` counts each sequence's earlier ones.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class _Rows(NamedTuple):
    """For each row. Padding is a last sequence, of length 0."""

    place: Tensor
    length: Tensor
    context_end: Tensor
    history_end: Tensor


def _rows(
    seq_offsets: Tensor,
    tokens: int,
    num_contexts: Tensor | None,
    num_targets: Tensor | None,
    cache_lengths: Tensor | None,
) -> _Rows:
    row, lengths = torch.arange(tokens, device=seq_offsets.device), seq_offsets.diff()
    # `| 0` makes a copy that Inductor keeps. On a GPU, torch 2.11's searches a slice from its base's start.
    sequence = torch.bucketize(row, seq_offsets | 0, right=True) - 1

    def spread(name: str, counts: Tensor | None) -> Tensor:
        if counts is None:
            return torch.zeros_like(row)
        if counts.shape != lengths.shape:
            raise ValueError(f"{name} must have the shape {list(lengths.shape)}, got {list(counts.shape)}")
        return F.pad(counts, (0, 1))[sequence]

    cached, new = spread("cache_lengths", cache_lengths), spread("lengths", lengths)
    return _Rows(
        place=cached + row - seq_offsets[sequence],
        length=cached + new,
        context_end=spread("num_contexts", num_contexts),
        history_end=cached + (new - spread("num_targets", num_targets)).clamp(min=0),
    )


def _prefix_and_run(rows: _Rows, prefix_end: Tensor, start: Tensor, end: Tensor) -> Tensor:
    bounds = torch.stack([torch.zeros_like(prefix_end), prefix_end, start, end], 1)
    return bounds.clamp(min=0).minimum(rows.length[:, None]).int().unflatten(1, (2, 2))


def semi_local_ranges(
    seq_offsets: Tensor,
    tokens: int,
    window: int,
    first_keys: int,
    num_targets: Tensor | None = None,
    *,
    cache_lengths: Tensor | None = None,
) -> Tensor:
    """The mask of ULTRA-HSTU and TorchEasyRec. Leave the op's other mask arguments at their defaults.

    A history token sees the last `window` keys up to itself, and those of the `first_keys` that are not
    after it. A target sees all the history, and not itself.
    """
    if window < 0 or first_keys < 0:
        raise ValueError(f"window and first_keys must be at least 0, got {window} and {first_keys}")
    rows = _rows(seq_offsets, tokens, None, num_targets, cache_lengths)
    is_history = rows.place < rows.history_end
    end = torch.where(is_history, rows.place + 1, 0)
    prefix_end = torch.where(is_history, end.clamp(max=first_keys), rows.history_end)
    return _prefix_and_run(rows, prefix_end, end - window, end)


def grouped_target_ranges(
    seq_offsets: Tensor,
    tokens: int,
    num_contexts: Tensor | None = None,
    num_targets: Tensor | None = None,
    group_size: int = 1,
    *,
    cache_lengths: Tensor | None = None,
) -> Tensor:
    """NVIDIA's mask. Context sees later keys, so with `num_contexts` the op needs `causal=False`.

    Context sees all context and history, and history is causal. A target sees both, and its own group up to
    itself. Leave the op's other mask arguments at their defaults: its `num_targets` would hide the group.
    The ops for a cache have no `causal`, so give them the largest context as `contextual_seq_len`.
    """
    if group_size < 1:
        raise ValueError(f"group_size must be at least 1, got {group_size}")
    rows = _rows(seq_offsets, tokens, num_contexts, num_targets, cache_lengths)
    is_target, end = rows.place >= rows.history_end, rows.place + 1
    prefix_end = torch.where(is_target | (rows.place < rows.context_end), rows.history_end, end)
    group_start = rows.place - (rows.place - rows.history_end) % group_size
    return _prefix_and_run(rows, prefix_end, group_start * is_target, end * is_target)
