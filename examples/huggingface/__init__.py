"""Swap the norms of a Hugging Face model, or of any other, for the fused ones.

`walk` visits the model. `probe` finds which `formula` a module computes, by running its `stand_in`, and
`swap` moves that module to the ops.
"""

from .command import logits, main
from .walk import Report, swap_and_report, swap_norms

__all__ = ["Report", "logits", "main", "swap_and_report", "swap_norms"]
