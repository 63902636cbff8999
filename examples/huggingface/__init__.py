"""Fuse a Hugging Face model, or any other, for eager mode.

`walk` visits its norms. `probe` and `spatial` find which `formula` one computes, by running its `stand_in`,
and `swap` moves it to the ops, for as long as its `settings` stay. `fusion` does that too, and adds the gated
`mlp`, and a `plan` for each module whose own code applies a `rotary` embedding or an `activation` to a norm.
"""

from .command import logits, main
from .fusion import fuse
from .walk import Report, swap_and_report, swap_norms

__all__ = ["Report", "fuse", "logits", "main", "swap_and_report", "swap_norms"]
