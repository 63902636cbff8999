"""Fused normalization and HSTU ops. Importing this package registers `torch.ops.normops.*`."""

from . import ops as _ops  # noqa: F401

__version__ = "0.6.0"
__all__ = ["__version__"]
