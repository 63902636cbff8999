"""Jagged attention, serving from a paged cache, and an HSTU layer: whole, and in two halves."""

from . import attention, flops, layer, layer_input, layer_output, paged  # noqa: F401
