"""Jagged attention, and the two halves of an HSTU layer."""

from . import attention, flops, layer_input, layer_output  # noqa: F401
