"""Reads a function's own syntax tree, and builds a changed copy of the function from it."""

import ast
import inspect
import linecache
from types import CellType, CodeType, FunctionType
from typing import Any

from .bytecode import nested_code
from .stand_in import Mismatch


class Source:
    """It has the whole file, since the code around a function decides how Python compiles it."""

    def __init__(self, decorated: Any) -> None:
        self.decorated, self.function = decorated, inspect.unwrap(decorated)
        if not isinstance(self.function, FunctionType):
            raise Mismatch("its forward is not a Python function")
        self.code = self.function.__code__
        text = "".join(linecache.getlines(self.code.co_filename, self.function.__globals__))
        try:
            self.file = ast.parse(text)
            self.tree = next(filter(self._is_its_definition, ast.walk(self.file)))
            is_current = self._compiled() == self.code
        except (SyntaxError, StopIteration):
            is_current = False
        if not is_current:
            raise Mismatch("the source of its forward is missing, or has changed since its import")

    def _is_its_definition(self, node: Any) -> Any:
        if not isinstance(node, ast.FunctionDef) or node.name != self.code.co_name:
            return False
        first: Any = [*node.decorator_list, node][0]
        return first.lineno == self.code.co_firstlineno

    def _compiled(self) -> CodeType:
        file = compile(ast.fix_missing_locations(self.file), self.code.co_filename, "exec", dont_inherit=True)
        place = self.code.co_name, self.code.co_firstlineno
        return next(code for code in nested_code(file) if (code.co_name, code.co_firstlineno) == place)

    def inner_function(self, name: str) -> FunctionType | None:
        found = [code for code in nested_code(self.code) if code.co_name == name and not code.co_freevars]
        return FunctionType(found[0], self.function.__globals__) if len(found) == 1 else None

    def rebuilt(self, name: str, value: Any) -> FunctionType:
        """The function as its tree now stands, inside the same decorators. It has `value` under that name."""
        arguments: ast.arguments = self.tree.args  # type: ignore[attr-defined]
        arguments.kwonlyargs.append(ast.arg(name))
        arguments.kw_defaults.append(ast.Constant(None))
        function = _copy(self.function, self._compiled(), self.function.__closure__)
        function.__kwdefaults__ = (self.function.__kwdefaults__ or {}) | {name: value}
        return self._decorated_like(self.decorated, function)

    def _decorated_like(self, wrapper: Any, function: FunctionType) -> FunctionType:
        if wrapper is self.function:
            return function
        cells = getattr(wrapper, "__closure__", None) or ()
        holders = [cell for cell in cells if cell.cell_contents is wrapper.__wrapped__]
        if not holders:
            raise Mismatch("its forward has a decorator that cannot be copied")
        inner = CellType(self._decorated_like(wrapper.__wrapped__, function))
        return _copy(
            wrapper, wrapper.__code__, tuple(inner if cell is holders[0] else cell for cell in cells)
        )


def _copy(function: FunctionType, code: CodeType, closure: tuple[CellType, ...] | None) -> FunctionType:
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
