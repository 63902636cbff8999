"""Position and time embeddings."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .jagged import count_up_to, locate


def add_position_embeddings(
    x: Tensor,
    seq_offsets: Tensor,
    position_weight: Tensor,
    *,
    alpha: float = 1.0,
    from_end: bool = False,
    num_targets: Tensor | None = None,
    contextual_seq_len: int = 0,
    cache_lengths: Tensor | None = None,
    time_weight: Tensor | None = None,
    time_boundaries: Any = None,
    timestamps: Any = None,
    query_times: Tensor | None = None,
    dropout_ratio: float = 0.0,
    training: bool = True,
) -> Tensor:
    sequence, index, real = locate(seq_offsets, x.size(0))
    before_targets = (seq_offsets.diff() - (0 if num_targets is None else num_targets))[sequence]
    if from_end:
        counted_back = (before_targets - index).clamp(min=0) + contextual_seq_len
        position = index.where(index < contextual_seq_len, counted_back)
    else:
        position = index.minimum(before_targets) + (0 if cache_lengths is None else cache_lengths[sequence])
    out = alpha * x + F.embedding(position.clamp(0, position_weight.size(0) - 1), position_weight)
    if time_weight is not None:
        now = timestamps[seq_offsets[sequence + 1] - 1] if query_times is None else query_times[sequence]
        out = out + F.embedding(count_up_to(time_boundaries, now - timestamps), time_weight)
    return F.dropout(out, dropout_ratio, training).where(real[:, None], 0).to(x.dtype)
