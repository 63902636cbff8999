"""One autograd formula for every forward op: save its arguments, and call its backward op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import internals
from ..meta.common import Results
from .private import PrivateOp

# From a forward's arguments and results, the backward's arguments up to the incoming gradients.
Saver = Callable[[tuple[Any, ...], Results], Sequence[Any]]


def _arguments_and_stats(args: tuple[Any, ...], results: Results) -> Sequence[Any]:
    return *args, *results[1:]


def register_gradient(
    forward_op: PrivateOp,
    backward_op: PrivateOp,
    differentiable: int = 1,
    save: Saver = _arguments_and_stats,
    skip_connection: bool = False,
) -> None:
    """The forward's first `differentiable` results have gradients, which may each be None.

    With `skip_connection`, the input after those that the backward op serves gets the incoming
    gradient itself, which an op could only return as a copy.
    """
    saved_slots = backward_op.tensor_slots[:-differentiable]
    inputs = backward_op.result_count

    def forward(ctx: Any, run: Callable[..., Results], *args: Any) -> Results:
        results = run(*args)
        ctx.values = values = list(save(args, results))
        ctx.save_for_backward(*[values[slot] for slot in saved_slots])
        for slot in saved_slots:
            values[slot] = None
        ctx.mark_non_differentiable(*[t for t in results[differentiable:] if t is not None])
        ctx.set_materialize_grads(False)
        return results

    def backward(ctx: Any, *grads: torch.Tensor | None) -> Results:
        needs, grads = ctx.needs_input_grad, grads[:differentiable]
        if all(grad is None for grad in grads):
            return (None,) * len(needs)
        values = list(ctx.values)
        for slot, tensor in zip(saved_slots, ctx.saved_tensors, strict=True):
            values[slot] = tensor
        found = backward_op(*values, *grads, list(needs[1 : 1 + inputs]))
        found = (None, *found, grads[0] if skip_connection else None)
        return found + (None,) * (len(needs) - len(found))

    name = forward_op.name.title().replace("_", "")
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    forward_op.record = internals.bare_apply(type(name, (torch.autograd.Function,), methods))
