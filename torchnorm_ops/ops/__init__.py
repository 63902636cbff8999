"""The public ops, and the private ops that they are composed of.

A family imports its kernels only when a call first needs them, since Triton is optional and slow to load.
"""

from . import (  # noqa: F401
    embeddings,
    float8,
    gated_rms,
    hstu,
    jagged,
    mlp,
    modulated,
    mul_dropout,
    norm,
    residual,
    rotary,
    sampled_softmax,
    sandwich,
    spatial,
)
