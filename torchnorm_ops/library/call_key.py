"""A call's signature: all that its `check` and its prepared launches may depend on.

That is its options, and each tensor's dtype, device, rank and width and whether it is contiguous. Leading
sizes and `SymInt` arguments are no part of it. Nor is the width of a `PerRow` tensor, or the seed's layout.

Taking the signature is the largest cost of an eager call, so the function is written out for each op.
"""

from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

from .. import codegen, internals
from . import schema

Signature = tuple[Any, ...]

_TEMPLATE = """
def signature(a):
    {names} = {fields}
    try:
        if not is_watched() and {all_plain}:
            return {parts}
    except RuntimeError:
        return None
"""


def _part(parameter: Parameter) -> str:
    name = parameter.name
    if not schema.is_tensor(parameter):
        return f"a.{name}"
    if name == "seed":
        return "a.seed is not None and (a.seed.dtype, a.seed.device)"
    width = ("None", "shape and shape[-1]", "shape[-2:]")[schema.fixed_dimensions(parameter)]
    layout = f"len(shape := {name}.shape), {width}, {name}.is_contiguous()"
    return f"{name} is not None and ({name}.dtype, {name}.device, {layout})"


def signature_function(parameters: Sequence[Parameter]) -> Callable[[Any], Signature | None]:
    """It takes an op's arguments, and gives None where `internals.is_plain_eager` would be false."""
    names = [p.name for p in parameters if schema.is_tensor(p) and p.name != "seed"]
    source = _TEMPLATE.format(
        names=", ".join(names),
        fields=", ".join(f"a.{name}" for name in names),
        all_plain=" and ".join(f"({name} is None or {internals.IS_PLAIN.format(name)})" for name in names),
        parts=", ".join(_part(p) for p in parameters if not schema.is_symbolic(p)),
    )
    return codegen.define("signature", source, vars(internals))
