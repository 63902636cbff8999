"""The ranker's input: for each user, the request's context, the history and a slate of candidates."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .batch import Users

CONTEXT_TOKENS = 2  # the request's hour and its weekday
CONTEXT_VALUES = 24 + 7


class Slates(NamedTuple):
    """Histories and candidates are jagged. Rows past their last offsets are padding."""

    context: Tensor  # [users, CONTEXT_TOKENS]
    history: Tensor
    history_times: Tensor
    history_offsets: Tensor
    candidates: Tensor
    candidate_times: Tensor  # the request's, for each of its candidates
    candidate_offsets: Tensor


def pack_slates(
    histories: Users,
    candidates: Sequence[Sequence[int]],
    request_times: Sequence[int],
    device: torch.device | str = "cpu",
) -> Slates:
    """Times are in seconds."""
    if not len(histories) == len(candidates) == len(request_times):
        raise ValueError(
            "every user needs a history, candidates and a request time, "
            f"got {len(histories)}, {len(candidates)} and {len(request_times)}"
        )

    def tensor(values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int64, device=device)

    now = tensor(request_times)
    return Slates(
        torch.stack([now // 3600 % 24, 24 + now // 86400 % 7], 1),
        tensor(rating.item for history in histories for rating in history),
        tensor(rating.time for history in histories for rating in history),
        tensor(itertools.accumulate(map(len, histories), initial=0)),
        tensor(item for slate in candidates for item in slate),
        tensor(time for slate, time in zip(candidates, request_times, strict=True) for _ in slate),
        tensor(itertools.accumulate(map(len, candidates), initial=0)),
    )
