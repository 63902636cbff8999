"""One autograd formula for every forward op: save its arguments, and call its backward op."""

import itertools
from collections.abc import Callable, Collection, Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import fields, internals
from .private import Arguments, PrivateOp, Results

Unsaved = Callable[[Any], Iterable[str]]  # takes a forward op's arguments


def register_gradient(
    forward_op: PrivateOp[Arguments, Results],
    backward_op: PrivateOp[Any, Any],
    *,
    no_gradient: Collection[str] = (),
    skip_connection: str | None = None,
    unsaved: Unsaved | None = None,
    frees_saved: bool = False,
) -> None:
    """Connect the two ops by the names of their fields.

    The backward op takes the forward's arguments and results of the same names, and `d<name>` for each result
    that it differentiates. With several of those, each may be None. Its results are named after the inputs.
    Further arguments with defaults, and further results at the end, are left to the HSTU layer.

    `no_gradient` lists the other tensor inputs, so that none can be forgotten. The input `skip_connection`
    gets the one incoming gradient itself, which an op could only return as a copy. `unsaved` names the
    arguments and results that a call's backward can do without. In their place it gets None or, if its schema
    demands a tensor, an empty one of the same dtype.

    With `frees_saved`, only the backward op holds what was saved, so no hook or second attempt can read it.
    """
    served = list(itertools.takewhile(forward_op.names.__contains__, backward_op.results._fields))
    unasked = (False,) * (len(backward_op.results._fields) - len(served))
    given = [p.name for p in backward_op.parameters if p.default is p.empty or p.name in forward_op.names]
    tensors = [name for name in given if name in backward_op.tensor_names]
    wrt = (*served, skip_connection) if skip_connection else served
    if forgotten := set(forward_op.tensor_names) - {*wrt, *no_gradient}:
        raise TypeError(
            f"{forward_op.name} must give {sorted(forgotten)} gradients, or list them in no_gradient"
        )
    differentiable = [name for name in forward_op.results._fields if f"d{name}" in backward_op.names]
    incoming = [f"d{name}" for name in differentiable]
    saved_results = [name for name in forward_op.results._fields if name in backward_op.names]
    saved_inputs = [name for name in tensors if name not in (*incoming, *saved_results)]
    scalars = [name for name in given if name not in (*tensors, "needs")]

    backward_names = (*saved_inputs, *saved_results, *scalars, *incoming, "needs")
    inputs_of, outputs_of = fields.attributes(wrt), attrgetter(*differentiable)
    saved_inputs_of, scalars_of = fields.attributes(saved_inputs), fields.attributes(scalars)
    saved_results_of = fields.attributes(saved_results)
    places = {name: place for place, name in enumerate((*saved_inputs, *saved_results))}
    demanded = {p.name for p in backward_op.parameters if p.annotation is Tensor}

    class Formula(torch.autograd.Function):
        """Autograd is shown only what can have a gradient, since each argument and result costs host time."""

        @staticmethod
        def forward(ctx: Any, call: tuple[Any, ...], *inputs: Tensor | None) -> Any:
            run, a, found = call
            found.append(results := run(a))
            saved = [*saved_inputs_of(a), *saved_results_of(results)]
            if unsaved:
                for name in unsaved(a):
                    saved[places[name]] = saved[places[name]].new_empty(0) if name in demanded else None
            ctx.save_for_backward(*saved)
            ctx.set_materialize_grads(False)
            ctx.scalars = scalars_of(a)
            return outputs_of(results)

        @staticmethod
        @internals.not_a_compile_target
        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            if grads[0] is None and all(grad is None for grad in grads):
                return (None,) * (1 + len(wrt))
            needs = backward_op.results(*ctx.needs_input_grad[1 : 1 + len(served)], *unasked)
            a = backward_op.arguments(
                **dict(zip(backward_names, (*ctx.saved_tensors, *ctx.scalars, *grads, needs)))
            )
            if is_dynamo_compiling():  # compiled autograd
                found = backward_op.dispatch(a)[: len(served)]
            else:
                if frees_saved:
                    internals.let_go_of_saved(ctx)
                found = backward_op(a)[: len(served)]
            if skip_connection:
                return (None, *found, grads[0] if ctx.needs_input_grad[-1] else None)
            return (None, *found)

    internals.name_function(Formula, forward_op.name.title().replace("_", ""))
    apply = internals.bare_apply(Formula)

    def with_gradient(run: Callable[[Arguments], Results], a: Arguments) -> Results:
        found: list[Results] = []
        apply((run, a, found), *inputs_of(a))  # attaches the backward to the results that it is shown
        return found[0]

    forward_op.with_gradient = with_gradient


def refuse_gradient(op: PrivateOp[Arguments, Results], reason: str) -> None:
    """For an op that may be called with gradients on so long as none reaches it."""
    tensors_of = fields.attributes(op.tensor_names)

    class Refusal(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, call: tuple[Any, ...], *inputs: Tensor | None) -> Any:
            run, a = call
            return tuple(run(a))

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> None:
            raise RuntimeError(reason)

    internals.name_function(Refusal, op.name.title().replace("_", ""))
    apply = internals.bare_apply(Refusal)
    op.with_gradient = lambda run, a: op.results(*apply((run, a), *tensors_of(a)))
