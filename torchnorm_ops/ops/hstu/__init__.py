"""Jagged attention, and an HSTU layer: whole, and in two halves."""

from . import attention, flops, layer, layer_input, layer_output  # noqa: F401
