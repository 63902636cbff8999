"""Where a fusion beats the code that Inductor writes, by `python -m benchmarks.unedited fusions`."""

import math
from typing import Any

import torch

from .match import Match
from .nodes import example, hint

NEVER = range(0)
DECODING_ROWS = 32  # the most for which the MLP has a kernel that streams its weights
WIDEST = 8192  # wider rows outgrow the registers


def _from(values: int) -> range:
    return range(values, 2**63)


# The numbers of values in the input, for inference and for training.
GAINS = {
    "add and norm": (NEVER, range(2**21, 2**23 + 1)),  # beyond the L2 cache, Inductor's backward is faster
    "sandwich norm": (_from(2**20), _from(2**20)),
    "adaptive norm": (_from(2**20), NEVER),
    "add and adaptive norm": (_from(2**20), _from(2**22)),
    "gated norm": (NEVER, _from(2**21)),
    "norm and rotation": (_from(2**22), _from(2**20)),
    "group norm and SiLU": (_from(2**23), _from(2**26)),
    "gated MLP": (_from(2**22), _from(2**22)),
    "MLP block": (_from(2**22), _from(2**22)),
}


def why_no_gain(match: Match) -> str | None:
    """With dynamic shapes, the sizes of the first call decide."""
    x, out = example(match.inputs[0]), example(match.outputs[0])
    if not is_on_hopper(x):
        return "a gain has been measured only on Hopper GPUs"
    if out.dtype.itemsize != 2 or (x.dtype.itemsize != 2 and match.kind != "gated MLP"):
        return "a gain has been measured only in 16-bit dtypes"
    values, width = _values(x, *match.inputs[1 : match.sources]), hint(x.shape[-1])
    if "MLP" in match.kind:
        if any(hint(size) % 8 for size in example(match.inputs[-1]).shape):
            return "its kernels need sizes that are multiples of 8"
        if 0 < values <= DECODING_ROWS * width and not out.requires_grad:
            return None
        if values < 2048 * width:
            return "cuBLAS is as fast for this number of rows"
    elif "group" not in match.kind and width > WIDEST:
        return "its rows are too wide to gain"
    if "adaptive" in match.kind and any(map(_varies_by_token, match.inputs[-4:-2])):
        return "Inductor is as fast with a scale or shift for each token"
    if values not in GAINS[match.kind][out.requires_grad]:
        return f"Inductor is as fast at this size in {'training' if out.requires_grad else 'inference'}"
    return None


def is_on_hopper(x: torch.Tensor) -> bool:
    return x.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(x.device)[0] == 9


def _values(*tensors: Any) -> int:
    return sum(math.prod(map(hint, example(tensor).shape)) for tensor in tensors)


def _varies_by_token(modulator: Any) -> bool:
    return modulator is not None and [hint(size) for size in example(modulator).shape[-2:-1]] not in ([], [1])
