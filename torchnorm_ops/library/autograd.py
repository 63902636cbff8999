"""One autograd formula for every forward op: save its arguments, and call its backward op."""

from collections.abc import Callable, Collection
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import fields, internals
from .private import Arguments, PrivateOp, Results


def register_gradient(
    forward_op: PrivateOp[Arguments, Results],
    backward_op: PrivateOp[Any, Any],
    *,
    save: Callable[[Arguments, Results], dict[str, Any]] = lambda a, results: {},
    no_gradient: Collection[str] = (),
    skip_connection: str | None = None,
) -> None:
    """Connect the two ops by the names of their fields.

    The backward op gets the forward's arguments, amended by what `save` returns, and `d<name>` for each
    result that it differentiates. With several, each may be None. It returns gradients named after inputs.

    `no_gradient` lists the other tensor inputs, so that none can be forgotten. The input `skip_connection`
    gets the one incoming gradient itself, which an op could only return as a copy.
    """
    served = backward_op.results._fields
    wrt = (*served, skip_connection) if skip_connection else served
    if forgotten := set(forward_op.tensor_names) - {*wrt, *no_gradient}:
        raise TypeError(
            f"{forward_op.name} must give {sorted(forgotten)} gradients, or list them as having none"
        )
    differentiable = [name for name in forward_op.results._fields if f"d{name}" in backward_op.names]
    incoming = [f"d{name}" for name in differentiable]
    saved_tensors = [name for name in backward_op.tensor_names if name not in incoming]
    saved_scalars = [name for name in backward_op.names if name not in (*backward_op.tensor_names, "needs")]

    names = (*saved_tensors, *saved_scalars, *incoming, "needs")
    inputs_of, outputs_of = fields.attributes(wrt), attrgetter(*differentiable)
    tensors_of, scalars_of = fields.items(saved_tensors), fields.items(saved_scalars)

    class Formula(torch.autograd.Function):
        """Autograd is shown only what can have a gradient, since each argument and result costs host time."""

        @staticmethod
        def forward(ctx: Any, call: tuple[Any, ...], *inputs: Tensor | None) -> Any:
            run, a, found = call
            found.append(results := run(a))
            saved = vars(a) | save(a, results)
            ctx.save_for_backward(*tensors_of(saved))
            ctx.scalars = scalars_of(saved)
            ctx.set_materialize_grads(False)
            return outputs_of(results)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            if grads[0] is None and all(grad is None for grad in grads):
                return (None,) * (1 + len(wrt))
            needs = backward_op.results(*ctx.needs_input_grad[1 : 1 + len(served)])
            named = zip(names, (*ctx.saved_tensors, *ctx.scalars, *grads, needs))
            if is_dynamo_compiling():  # compiled autograd
                found = backward_op.dispatch(backward_op.arguments(**dict(named)))
            else:
                a = object.__new__(backward_op.arguments)  # as `copy` does: keywords take three times as long
                vars(a).update(named)
                found = backward_op(a)
            return (None, *found, *grads) if skip_connection else (None, *found)

    internals.name_backward_node(Formula, backward_op.name.title().replace("_", ""))
    apply = internals.bare_apply(Formula)

    def with_gradient(run: Callable[[Arguments], Results], a: Arguments) -> Results:
        found: list[Results] = []
        apply((run, a, found), *inputs_of(a))  # attaches the backward to the results that it is shown
        return found[0]

    forward_op.with_gradient = with_gradient
