"""The HSTU paper's learned bias for relative position and time."""

import math

import torch
from torch import Tensor, nn

# Each bucket of time differences is about 1.35 times as wide as the one before.
TIME_BOUNDARIES = [math.ceil(math.exp(0.301 * bucket)) for bucket in range(1, 129)]


class RelativeBias(nn.Module):
    def __init__(self, max_length: int) -> None:
        super().__init__()
        self.position = nn.Parameter(0.02 * torch.randn(2 * max_length - 1))
        self.time = nn.Parameter(0.02 * torch.randn(len(TIME_BOUNDARIES) + 1))
        self.boundaries = nn.Buffer(torch.tensor(TIME_BOUNDARIES), persistent=False)

    def arguments(self, key_times: Tensor | None, query_times: Tensor | None) -> dict[str, Tensor | None]:
        """The keywords for any op that attends."""
        return dict(
            position_bias=self.position,
            time_bias=self.time,
            time_boundaries=self.boundaries,
            query_times=query_times,
            key_times=key_times,
        )
