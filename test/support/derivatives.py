"""An op as a function for torch.func, and the judge of its derivatives."""

import torch
from compare import call, comparable, differentiable_names, is_float


def as_function(op, arguments):
    """The op as a function from its differentiable inputs to its float results, and those inputs."""
    names = differentiable_names(arguments)

    def function(*inputs):
        results = call(op, arguments | dict(zip(names, inputs, strict=True)))
        return tuple(comparable(result) for result in results if is_float(result))

    return function, tuple(arguments[name] for name in names)


def loss(function):
    return lambda *inputs: sum(result.sin().sum() for result in function(*inputs))


def grad(function, inputs):
    return torch.func.grad(loss(function), tuple(range(len(inputs))))(*inputs)


def assert_close_to_exact(got, want):
    for ours, exact in zip(*[torch.utils._pytree.tree_leaves(tree) for tree in (got, want)], strict=True):
        assert (ours - exact).norm() <= 2e-5 * exact.norm()
