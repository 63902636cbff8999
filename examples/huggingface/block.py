"""Finds, in a function's syntax tree, the statements that compute `s = a + b; s + mlp(norm(s))`."""

import ast
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from .flow import is_read_in


@dataclass(eq=False)
class Value:
    """What a variable holds: a sum, the result of a child's call, or what it held before the statements."""

    source: Any  # the operator, the child's expression, or the variable
    operands: tuple["Value", ...] = ()

    def summands(self) -> tuple["Value", ...]:
        return self.operands if isinstance(self.source, ast.Add) else ()

    def is_a_call_of(self, names: Collection[str]) -> bool:
        return isinstance(self.source, ast.Attribute) and self.source.attr in names


class Block(NamedTuple):
    statements: slice
    result: str
    norm: ast.Attribute
    mlp: ast.Attribute
    summands: list[ast.Name]


def find_block(function: Any, norms: Collection[str], mlps: Collection[str]) -> Block | None:
    for start in reversed(range(len(function.body))):
        variables: dict[str, Value] = {}
        steps: list[Value] = []
        for stop, statement in enumerate(function.body[start:], start + 1):
            if not isinstance(statement, ast.Assign) or not isinstance(
                target := statement.targets[0], ast.Name
            ):
                break
            if len(statement.targets) > 1 or not (value := _evaluate(statement.value, variables, steps)):
                break
            variables[target.id] = value
            others_are_dead = not any(
                is_read_in(name, function, stop) for name in variables.keys() - {target.id}
            )
            if len(steps) == 4 and value is steps[-1] and _is_a_block(steps, norms, mlps) and others_are_dead:
                stream, norm, mlp, _ = steps
                summands = [summand.source for summand in stream.operands]
                return Block(slice(start, stop), target.id, norm.source, mlp.source, summands)
    return None


def _evaluate(node: ast.expr, variables: dict[str, Value], steps: list[Value]) -> Value | None:
    """Adds each sum and call to the steps. Returns None for any other kind of expression."""
    match node:
        case ast.Name(name):
            return variables.get(name) or Value(node)
        case ast.BinOp(left, ast.Add(), right):
            source, operands = node.op, [left, right]
        case ast.Call(ast.Attribute(ast.Name(owner)), [argument], []) if owner not in variables:
            source, operands = node.func, [argument]  # type: ignore[assignment]
        case _:
            return None
    values: list[Any] = [_evaluate(operand, variables, steps) for operand in operands]
    if not all(values):
        return None
    steps.append(Value(source, tuple(values)))
    return steps[-1]


def _is_a_block(steps: list[Value], norms: Collection[str], mlps: Collection[str]) -> bool:
    stream, norm, mlp, total = steps
    is_a_chain = (norm.operands, mlp.operands) == ((stream,), (norm,)) and set(total.summands()) == {
        stream,
        mlp,
    }
    return is_a_chain and bool(stream.summands()) and norm.is_a_call_of(norms) and mlp.is_a_call_of(mlps)
