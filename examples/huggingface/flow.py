"""Finds, in a function's syntax tree, the norm calls whose result only one later call reads."""

import ast
from collections.abc import Collection, Iterator, Sequence
from typing import Any


def calls_in(function: Any) -> Iterator[ast.Call]:
    """Not those in an inner function, a lambda or a comprehension, which have their own scope."""
    for child in ast.iter_child_nodes(function):
        if not isinstance(child, ast.FunctionDef | ast.ClassDef | ast.Lambda) and not hasattr(
            child, "generators"
        ):
            if isinstance(child, ast.Call):
                yield child
            yield from calls_in(child)


def norms_read_by(
    function: Any, norms: Collection[str], readers: Sequence[ast.Call]
) -> Iterator[tuple[Any, ast.Call]]:
    """Each call of one of these attributes whose result goes to one reader alone, with that reader."""
    for reader in readers:
        for argument in reader.args:
            if norm := _norm_in(argument, norms):
                yield norm, reader
    for statement, following in _with_what_follows(function.body, []):
        is_named = isinstance(statement, ast.Assign) and [type(t) for t in statement.targets] == [ast.Name]
        if is_named and (norm := _norm_in(statement.value, norms)):
            use = _only_use(statement.targets[0].id, following, function)
            yield from ((norm, reader) for reader in readers if use in reader.args)


def _norm_in(value: Any, norms: Collection[str]) -> ast.Call | None:
    """Sees through transposes, as in `self.q_norm(q).transpose(1, 2)`."""
    if not isinstance(value, ast.Call) or not isinstance(value.func, ast.Attribute) or value.keywords:
        return None
    if any(isinstance(argument, ast.Starred) for argument in value.args):
        return None
    if value.func.attr == "transpose" and len(value.args) == 2:
        return _norm_in(value.func.value, norms)
    return value if value.func.attr in norms and len(value.args) == 1 else None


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


def _only_use(name: str, following: list[Any], function: Any) -> ast.Name | None:
    """The one place that reads the variable's present value, if only harmless statements come before it."""
    if _escapes(name, function):
        return None
    for statement in following:
        if not isinstance(statement, ast.Assign | ast.Return) or _may_write(statement):
            return None
        reads, writes = _uses(name, statement, ast.Load), _uses(name, statement, ast.Store)
        if reads or writes or isinstance(statement, ast.Return):
            ends_here = writes or isinstance(statement, ast.Return) or _is_read_once(name, function)
            return reads[0] if len(reads) == 1 and ends_here else None
    return None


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


def _may_write(statement: Any) -> bool:
    """To a tensor, such as the input of a norm that is waiting."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            return True
        if isinstance(node, ast.Attribute) and node.attr.endswith("_") and not node.attr.endswith("__"):
            return True
        if isinstance(node, ast.keyword) and node.arg in ("out", "inplace"):
            return True
    return False
