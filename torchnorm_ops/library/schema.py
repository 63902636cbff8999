"""The op namespace, and schemas written from Python signatures so that the two cannot differ."""

import dataclasses
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..meta.common import ByHead, Matrix, Mutated, Needs, PerRow, Probability, Seed, SymInt

NAMESPACE = "normops"
LIBRARY = torch.library.Library(NAMESPACE, "DEF")

SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    ByHead: "Tensor",
    Matrix: "Tensor",
    PerRow: "Tensor",
    PerRow | None: "Tensor?",
    Seed | None: "Tensor?",
    Mutated: "Tensor(a!)",
    bool: "bool",
    Needs: "bool[]",
    int: "int",
    int | None: "int?",
    SymInt: "SymInt",
    SymInt | None: "SymInt?",
    Sequence[SymInt]: "SymInt[]",
    float: "float",
    Probability: "float",
    float | None: "float?",
    str: "str",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
}


def _releases(arguments: Any) -> dict[str, tuple[int, ...]]:
    """That which brought each field of a dataclass that `added_in` marks."""
    fields = dataclasses.fields(arguments) if dataclasses.is_dataclass(arguments) else ()
    return defaultdict(tuple, {field.name: field.metadata.get("added_in", ()) for field in fields})


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """`**options: Annotated[Any, source]` stands for the keyword-only parameters of `source`."""
    parameters = list(inspect.signature(function).parameters.values())
    if parameters and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
        (source,) = parameters.pop().annotation.__metadata__
        options, added_in = parameters_of(source), _releases(source)
        parameters += sorted((p for p in options if p.kind is p.KEYWORD_ONLY), key=lambda p: added_in[p.name])
    return parameters


def private_parameters(arguments: Any) -> list[inspect.Parameter]:
    """All positional: the required fields, then the others, and last any that `added_in` marks."""
    added_in = _releases(arguments)
    parameters = [p.replace(kind=p.POSITIONAL_OR_KEYWORD) for p in parameters_of(arguments)]
    return sorted(parameters, key=lambda p: (p.default is not p.empty, added_in[p.name]))


def is_tensor(parameter: inspect.Parameter) -> bool:
    return SCHEMA_TYPES[parameter.annotation].startswith("Tensor")


def is_seed(parameter: inspect.Parameter) -> bool:
    return parameter.annotation == Seed | None


def is_symbolic(parameter: inspect.Parameter) -> bool:
    return SCHEMA_TYPES[parameter.annotation].startswith("SymInt")


def fixed_dimensions(parameter: inspect.Parameter) -> int:
    """How many of a tensor's last sizes are part of a call's key."""
    return {Tensor: 1, Tensor | None: 1, ByHead: 2, Matrix: 2}.get(parameter.annotation, 0)


def returns_of(results: type) -> str:
    """The return type of an op that gives the fields of this named tuple. It gives a lone one bare."""
    fields = parameters_of(results)
    if len(fields) == 1:
        return SCHEMA_TYPES[fields[0].annotation]
    return f"({', '.join(f'{SCHEMA_TYPES[field.annotation]} {field.name}' for field in fields)})"


def define(name: str, parameters: Iterable[inspect.Parameter], returns: str) -> Any:
    """Declare an op, and return its overload."""
    arguments: list[str] = []
    for parameter in parameters:
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in arguments:
            arguments.append("*")
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}".replace("'", '"')
        arguments.append(f"{SCHEMA_TYPES[parameter.annotation]} {parameter.name}{default}")
    # Conservative aliasing stops TorchScript from merging two calls that must draw different masks.
    # An op without results writes in place, and its schema says where.
    LIBRARY.define(
        f"{name}({', '.join(arguments)}) -> {returns}",
        alias_analysis="FROM_SCHEMA" if returns == "()" else "CONSERVATIVE",
        tags=(torch.Tag.pt2_compliant_tag,),
    )
    return getattr(getattr(torch.ops, NAMESPACE), name).default
