"""Where a fusion beats the code that Inductor writes. docs/performance.md has the measurements."""

import math

import torch

from .match import Match
from .nodes import example, hint


def why_no_gain(match: Match) -> str | None:
    x = example(match.inputs[0])
    if not x.is_cuda or torch.version.hip or torch.cuda.get_device_capability(x.device)[0] != 9:
        return "it has been measured only on Hopper GPUs"
    if math.prod(map(hint, x.shape)) < 2**20 and "MLP" not in match.kind:
        return "too small"
    return None
