"""Making a function from its source, for the few places where a loop would cost too much host time."""

import functools
import linecache
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any


@functools.cache
def _compile(source: str) -> CodeType:
    filename = f"<normops {hash(source):x}>"
    # So that tracebacks, debuggers and `inspect.getsource` show it.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    return compile(source, filename, "exec")


def define(name: str, source: str, scope: Mapping[str, Any]) -> Callable[..., Any]:
    """The function of that name in `source`, which can use the names in `scope`."""
    namespace = dict(scope)
    exec(_compile(source), namespace)
    return namespace[name]


def keyword_caller(names: Sequence[str]) -> Callable[..., Any]:
    """`call(record, function, ...)`, which calls the function with these fields of the record as well."""
    keywords = "".join(f"{name}=record.{name}, " for name in names)
    source = f"def call(record, function, *args, **more): return function(*args, {keywords}**more)"
    return define("call", source, {})
