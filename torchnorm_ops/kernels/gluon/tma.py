"""Copies to shared memory by the copy engine (TMA)."""

from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # the name in Triton 3.6


class Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Triton's checks take longer than a launch. The caller makes those that depend on the call."""
