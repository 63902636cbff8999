"""Liger-Kernel's norms under our names, where it is installed."""

import importlib.util

from torch import Tensor

INSTALLED = importlib.util.find_spec("liger_kernel") is not None


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    return LigerLayerNormFunction.apply(x, weight, bias, 1e-5)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    # Float32 arithmetic throughout, and the incoming gradient left as it is: the same work as ours.
    return LigerRMSNormFunction.apply(x, weight, 1e-5, 0.0, "gemma", False)
