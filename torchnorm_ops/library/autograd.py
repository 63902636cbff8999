"""One autograd formula for every forward op: save its arguments, and call its backward op."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..meta.common import Results
from .private import PrivateOp

# From a forward's arguments and results, the backward's arguments up to the incoming gradients.
Saver = Callable[[tuple[Any, ...], Results], Sequence[Any]]


def _arguments_and_stats(args: tuple[Any, ...], results: Results) -> Sequence[Any]:
    return args + results[1:]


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
    tensor_slots, scalar_slots = backward_op.tensor_slots[:-differentiable], backward_op.scalar_slots[:-1]
    tensors_of, scalars_of = itemgetter(*tensor_slots), itemgetter(*scalar_slots)
    slots = tensor_slots + scalar_slots
    in_order = itemgetter(*map(slots.index, sorted(slots)))
    served = backward_op.result_count
    inputs = served + skip_connection

    # Autograd is shown only what can have a gradient, since each argument and result costs host time.
    def record(run: Callable[..., Results], args: tuple[Any, ...]) -> Results:
        others: list[Tensor | None] = []
        return *apply(*args[:inputs], (run, args, others)), *others

    def forward(ctx: Any, *shown: Any) -> Results:
        run, args, others = shown[-1]
        results = run(*args)
        others += results[differentiable:]
        values = save(args, results)
        ctx.save_for_backward(*tensors_of(values))
        ctx.scalars = scalars_of(values)
        ctx.set_materialize_grads(False)
        return results[:differentiable]

    def backward(ctx: Any, *grads: Tensor | None) -> Results:
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * (inputs + 1)
        found = backward_op(*in_order(ctx.saved_tensors + ctx.scalars), *grads, ctx.needs_input_grad[:served])
        return *found, *grads[:skip_connection], None

    name = forward_op.name.title().replace("_", "")
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    apply = internals.bare_apply(type(name, (torch.autograd.Function,), methods))
    forward_op.record = record
