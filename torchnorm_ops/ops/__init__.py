"""The public ops, and the private ops that they are composed of."""

from . import attention, flops, gated, layer_input, layer_output, norm, residual  # noqa: F401
