"""Gradients of a small graph, without autograd's engine.

The engine's first run asks the CUDA driver for its devices, even for CPU tensors. After that, a forked
process can use neither CUDA nor the engine.
"""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction


@torch.no_grad()
def gradients(out: Tensor, leaves: Sequence[Tensor], dout: Tensor) -> list[Tensor]:
    """A gradient is the sum over the paths to its leaf. A norm has few, so each is followed on its own."""
    totals = {leaf: torch.zeros_like(leaf) for leaf in leaves}

    def follow(node: Any, place: int, gradient: Tensor) -> None:
        outputs = node._input_metadata
        gradient = gradient.sum_to_size(outputs[place].shape).to(outputs[place].dtype)
        if hasattr(node, "variable"):
            totals[node.variable] += gradient
            return
        given = [torch.zeros(output.shape, dtype=output.dtype) for output in outputs]
        given[place] = gradient.clone()  # a hand-written backward may overwrite it
        for (earlier, earlier_place), value in _step(node, given):
            if earlier is not None and value is not None:
                follow(earlier, earlier_place, value)

    if out.grad_fn is not None:
        follow(out.grad_fn, out.output_nr, dout)
    return list(totals.values())


def _step(node: Any, given: list[Tensor]) -> Iterator[tuple[tuple[Any, int], Tensor | None]]:
    """Runs one node, and pairs its edges with their gradients."""
    if not isinstance(node, BackwardCFunction):
        return zip(node.next_functions, _as_tuple(node(*given)), strict=True)
    # A Function has an edge for each tensor, and returns a value for every argument.
    function: Any = node
    edges = [edge for edge in function.next_functions if edge[0] is not None]
    return zip(edges, compress(_as_tuple(function.apply(*given)), function.needs_input_grad), strict=True)


def _as_tuple(found: Any) -> tuple[Any, ...]:
    return found if isinstance(found, tuple) else (found,)
