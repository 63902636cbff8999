"""The model's input. Histories are jagged: end to end, with their offsets."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .ratings import Rating

Users = Sequence[Sequence[Rating]]


class Batch(NamedTuple):
    items: Tensor
    offsets: Tensor
    key_times: Tensor  # when each item was rated
    query_times: Tensor  # when the item after it was, or is asked for


def pack(histories: Users, request_times: Sequence[int], device: torch.device | str = "cpu") -> Batch:
    """`request_times` says when the item that follows each history is asked for."""

    def joined(rows: Iterable[Iterable[int]]) -> Tensor:
        return torch.tensor([value for row in rows for value in row], dtype=torch.int64, device=device)

    times = [[rating.time for rating in history] for history in histories]
    return Batch(
        joined([rating.item for rating in history] for history in histories),
        torch.tensor([0, *itertools.accumulate(map(len, histories))], device=device),
        joined(times),
        joined([*row, request][1:] for row, request in zip(times, request_times, strict=True)),
    )


def last_times(histories: Users) -> list[int]:
    return [history[-1].time for history in histories]


def hold_out(users: Users) -> tuple[Users, list[int]]:
    """Each history without its last rating, and that rating's time as the request's."""
    return [history[:-1] for history in users], last_times(users)
