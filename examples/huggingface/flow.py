"""Finds, in a function's syntax tree, the norms that can wait for the one call that reads their result."""

import ast
from collections.abc import Collection, Iterator, Sequence
from typing import Any

VIEWS = {
    "view",
    "reshape",
    "transpose",
    "permute",
    "flatten",
    "unflatten",
    "contiguous",
    "chunk",
    "split",
    "size",
}


def calls_in(tree: Any) -> Iterator[ast.Call]:
    """Not those in an inner function, a lambda or a comprehension, which have their own scope."""
    for child in ast.iter_child_nodes(tree):
        if isinstance(child, ast.Call):
            yield child
        if not isinstance(child, ast.FunctionDef | ast.ClassDef | ast.Lambda) and not hasattr(
            child, "generators"
        ):
            yield from calls_in(child)


def norms_read_by(
    function: Any, readers: Sequence[ast.Call], norms: Collection[str], harmless: Collection[str]
) -> Iterator[tuple[Any, ast.Call]]:
    """Each call of one of the `norms` that can wait, with its reader.

    While it waits, nothing may write to its input. So only views and the `harmless` attributes may be called.
    """
    allowed = {*VIEWS, *harmless}
    for reader in readers:
        if _is_harmless(reader, allowed, reader):
            yield from ((norm, reader) for argument in reader.args if (norm := _norm_in(argument, norms)))
    for statement, following in _with_what_follows(function.body, []):
        is_named = isinstance(statement, ast.Assign) and [type(t) for t in statement.targets] == [ast.Name]
        if is_named and (norm := _norm_in(statement.value, norms)):
            use, wait = _only_use(statement.targets[0].id, following, function)
            for reader in readers:
                if use in reader.args and all(_is_harmless(step, allowed, reader) for step in wait):
                    yield norm, reader


def _norm_in(value: Any, norms: Collection[str]) -> ast.Call | None:
    """Sees through transposes, as in `self.q_norm(q).transpose(1, 2)`."""
    if not isinstance(value, ast.Call) or not isinstance(value.func, ast.Attribute) or value.keywords:
        return None
    if value.func.attr == "transpose" and [type(argument) for argument in value.args] == [ast.Constant] * 2:
        return _norm_in(value.func.value, norms)
    takes_one = len(value.args) == 1 and not isinstance(value.args[0], ast.Starred)
    return value if value.func.attr in norms and takes_one else None


def _with_what_follows(block: list[Any], after: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Each statement, with those that are sure to run next, in the same modes. A `try` is left out."""
    for place, statement in enumerate(block):
        following = [*block[place + 1 :], *after]
        yield statement, following
        if isinstance(statement, ast.If):
            yield from _with_what_follows(statement.body, following)
            yield from _with_what_follows(statement.orelse, following)
        elif isinstance(statement, ast.For | ast.While | ast.With):
            yield from _with_what_follows(statement.body, [])


def _only_use(name: str, following: list[Any], function: Any) -> tuple[ast.Name | None, list[Any]]:
    """The one place that reads the variable's present value, and the statements up to there."""
    for place, statement in enumerate(following):
        if not isinstance(statement, ast.Assign | ast.Return):
            break
        reads = _uses(name, statement, ast.Load)
        ends = isinstance(statement, ast.Return) or any(_uses(name, t, ast.Store) for t in statement.targets)
        if len(reads) == 1 and (ends or _is_read_once(name, function)) and not _escapes(name, function):
            return reads[0], following[: place + 1]
        if reads or ends:
            break
    return None, []


def is_read_in(name: str, function: Any, first: int) -> bool:
    """Whether the function's statements from that one on may read the variable."""
    rest = ast.Module(function.body[first:], [])
    return _escapes(name, function) or bool(_uses(name, rest, ast.expr_context))


def _uses(name: str, tree: Any, context: type) -> list[ast.Name]:
    found = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    return [node for node in found if node.id == name and isinstance(node.ctx, context)]


def _is_read_once(name: str, function: Any) -> bool:
    updates = [node for node in ast.walk(function) if isinstance(node, ast.AugAssign)]
    return len(_uses(name, function, ast.Load)) == 1 and not any(
        _uses(name, node, ast.Store) for node in updates
    )


def _escapes(name: str, function: Any) -> bool:
    """Whether code elsewhere can read the variable."""
    for node in ast.walk(function):
        if isinstance(node, ast.Global | ast.Nonlocal) and name in node.names:
            return True
        is_a_closure = (
            isinstance(node, ast.FunctionDef | ast.Lambda | ast.GeneratorExp) and node is not function
        )
        if is_a_closure and _uses(name, node, ast.Load):
            return True
    return bool(_uses("locals", function, ast.Load))


def _is_harmless(tree: Any, allowed: Collection[str], reader: ast.Call) -> bool:
    """A call that takes the reader's result runs after it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            return False
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and reader not in ast.walk(node)]
    return all(getattr(call.func, "attr", "") in allowed for call in calls)
