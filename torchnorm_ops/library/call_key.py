"""A call's key: all that its `check` and its prepared launches may depend on.

That is its options, and each tensor's dtype, device, rank and width and whether it is contiguous. Of a float
it holds only the sign, so a schedule for one prepares nothing. Leading sizes and `SymInt` arguments are no
part of it. Nor is the width of a `PerRow` tensor, or the seed's layout.

Taking the key is the largest cost of an eager call. Writing its function out for each op saves 2 µs.
"""

from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

from .. import codegen, internals
from ..meta.common import Probability, drops_any
from . import schema

CallKey = tuple[Any, ...]

_TEMPLATE = """
def call_key(a):
    {names} = {fields}
    try:
        if not is_watched() and {all_plain}:
            return {parts}
    except RuntimeError:
        return None
"""
# The usual case of `is_plain` comes first, which saves a call for each tensor.
_IS_PLAIN = (
    "type({0}) in PLAIN_TYPES and not {0}.is_neg() and {0}.data_ptr() > ABOVE_ANY_OFFSET or is_plain({0})"
)


def _part(parameter: Parameter) -> str:
    name = parameter.name
    if parameter.annotation is Probability:
        return f"drops_any(a.{name})"
    if parameter.annotation is float:
        return f"a.{name} > 0, a.{name} == 0"
    if not schema.is_tensor(parameter):
        return f"a.{name}"
    if schema.is_seed(parameter):
        return f"a.{name} is not None and (a.{name}.dtype, a.{name}.device)"
    width = ("None", "shape and shape[-1]", "shape[-2:]")[schema.fixed_dimensions(parameter)]
    layout = f"len(shape := {name}.shape), {width}, {name}.is_contiguous()"
    return f"{name} is not None and ({name}.dtype, {name}.device, {layout})"


def key_function(parameters: Sequence[Parameter]) -> Callable[[Any], CallKey | None]:
    """It takes an op's arguments, and gives None where `internals.is_plain_eager` would be false."""
    names = [p.name for p in parameters if schema.is_tensor(p) and not schema.is_seed(p)]
    source = _TEMPLATE.format(
        names=", ".join(names),
        fields=", ".join(f"a.{name}" for name in names),
        all_plain=" and ".join(f"({name} is None or {_IS_PLAIN.format(name)})" for name in names),
        parts=", ".join(_part(p) for p in parameters if not schema.is_symbolic(p)),
    )
    used = ("is_watched", "is_plain", "PLAIN_TYPES", "ABOVE_ANY_OFFSET")
    scope = {name: getattr(internals, name) for name in used}
    return codegen.define("call_key", source, dict(scope, drops_any=drops_any))
