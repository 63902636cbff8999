"""The public ops, and the private ops that they are composed of.

A family imports its kernels only when a call first needs them, since Triton is optional and slow to load.
"""

from . import gated_rms, hstu, modulated, mul_dropout, norm, residual, rotary, sandwich  # noqa: F401
