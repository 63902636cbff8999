"""The only randomness in the package.

A seed is drawn by an ATen op and handed to a deterministic one. That way checkpointing replays it,
a CUDA graph renews it, and the compiler never merges two calls into one mask.
"""

import torch
from torch import Tensor

from .. import internals

_LARGEST = 2**63 - 1


def draw_seed(seed: int | None, p: float, like: Tensor) -> Tensor | None:
    """The seed as a tensor on `like`'s device, or None if nothing is dropped."""
    if p == 0:
        return None
    if seed is not None:
        return torch.full((), seed, dtype=torch.int64, device=like.device)
    return torch.randint(_LARGEST, (), device=like.device)


def keep_for_backward(seed: Tensor | None) -> None:
    """See to it that a compiled backward does not draw this seed again.

    The op that takes the seed does this, since a decomposed export has drawn it without `draw_seed`.
    """
    if seed is None or not internals.is_tracing() or not torch.is_grad_enabled():
        return
    node = internals.traced_node(seed)
    if node is None or torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return
    if internals.least_memory_budget(node.graph) == 0:
        raise RuntimeError(
            "activation_memory_budget must be above 0 for dropout with seed=None, got 0: "
            "backward would draw a new mask"
        )
    internals.never_recompute(node)
