"""Reads the nodes of a graph that Dynamo captured, however the model spelled each op."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

CASTS = {"to", "type", "type_as", "float", "half", "bfloat16"}
RESHAPES = {"view", "reshape", "flatten", "unflatten"}
PERMUTES = {"transpose", "permute", "movedim"}
VIEWS = RESHAPES | PERMUTES | {"getitem", "chunk", "split", "unbind", "squeeze", "unsqueeze"}
ARITHMETIC = {"add", "sub", "mul", "div", "neg", "pow", "square", "sqrt", "rsqrt", "reciprocal"}
ACTIVATIONS = {"silu", "sigmoid", "gelu", "tanh"}
NORMS = {"mean", "sum", "var", "layer_norm", "rms_norm", "group_norm"}
COPIES = {"contiguous", "dropout", "cat", "concat", "stack", "empty_like", "setitem"}
# A match may hold only these ops. They are smooth and have their formulas' gradients, so two subgraphs that
# agree on random values agree everywhere, in backward too. A clamp or a detach would break that.
SMOOTH = CASTS | VIEWS | ARITHMETIC | ACTIVATIONS | NORMS | COPIES | {"linear"}
TAKES_ANY_LAYOUT = {"conv2d", "scaled_dot_product_attention"}

_FUNCTIONS = {
    getattr(space, name): name
    for space in (operator, torch, Tensor, F)
    for name in (SMOOTH | TAKES_ANY_LAYOUT) - {"concat"}
    if callable(getattr(space, name, None))
} | {operator.truediv: "div", torch.concat: "concat"}


class Unsure(Exception):
    """Says why a subgraph stays as it was."""


def name(node: Any) -> str | None:
    if not isinstance(node, Node):
        return None
    if node.op == "call_method":
        return str(node.target)
    return _FUNCTIONS.get(node.target) if node.op == "call_function" else None


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(example(node), Tensor)


def arguments(node: Node, *names: str) -> dict[str, Any]:
    """The positional ones get these names."""
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def constant(argument: Any) -> Any:
    """With `dynamic=True`, a setting such as eps is symbolic. `Match.guard` keeps it at this value."""
    value = example(argument)
    if isinstance(value, torch.SymFloat) and value.node.hint is not None:
        return value.node.hint
    if isinstance(value, torch.SymInt):
        return static(value)
    if isinstance(argument, Node) and not isinstance(value, int | float):
        raise Unsure(f"`{argument}` is not a constant")
    return value


def static(size: Any) -> int:
    """The kernels are compiled for a width, so a graph with a dynamic one would recompile for each."""
    if not is_concrete_int(size):
        raise Unsure("its width is dynamic")
    return int(size)


def hint(size: Any) -> int:
    """The size in this call, with no guard on it. It is 0 if it depends on the data."""
    return size if isinstance(size, int) else size.node.hint or 0


def sizes(node: Any) -> list[str]:
    """As text, since to compare symbolic sizes would put a guard on them."""
    return [str(size) for size in example(node).shape]


def same_shape(a: Any, b: Any) -> bool:
    return is_tensor(a) and is_tensor(b) and sizes(a) == sizes(b)


def only_converts(node: Any) -> bool:
    """Whether it changes at most the dtype or the strides."""
    if name(node) == "dropout":
        given = arguments(node, "input", "p", "training")
        return given.get("training") is False or constant(given.get("p")) == 0
    copies = name(node) == "to" and (node.kwargs.get("copy") or True in node.args)
    return name(node) in {*CASTS, "contiguous"} and is_tensor(node) and bool(node.args) and not copies


def source(node: Any) -> Any:
    """The earliest node with these very values."""
    while only_converts(node) and node.args:
        before, after = example(node.args[0]), example(node)
        widens = (
            before.is_floating_point() and before.dtype.itemsize in (2, 4) and after.dtype == torch.float32
        )
        if before.device != after.device or not (widens or before.dtype == after.dtype):
            break
        node = node.args[0]
    return node


def before_conversions(node: Any) -> Any:
    while only_converts(node) and node.args:
        node = node.args[0]
    return node


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def after_conversions(node: Node) -> Node:
    while (user := only_user(node)) and only_converts(user):
        node = user
    return node


def operands(node: Any, op: str) -> list[tuple[Any, Any]]:
    """Both orders of an add's or a product's operands, or none if the node is another op."""
    if name(node) != op or len(node.args) != 2 or node.kwargs:
        return []
    return [node.args, node.args[::-1]]


def next_step(node: Node, op: str) -> tuple[Node | None, Any]:
    """The add or product that alone reads this value, and its other operand."""
    node = after_conversions(node)
    user = only_user(node)
    return next(((user, source(other)) for own, other in operands(user, op) if own is node), (None, None))


def plus_constant(node: Any) -> tuple[Any, float]:
    """Splits `1 + weight`."""
    for tensor, number in operands(node, "add"):
        if not is_tensor(number):
            return source(tensor), float(constant(number))
    return node, 0.0


def at_least(x: Any, node: Node, out: Node) -> Any:
    """For an op that returns the dtype of x, which must not round more than the subgraph does."""
    return x.to(torch.promote_types(example(node).dtype, example(out).dtype))
