"""The op namespace, and schemas written from Python signatures so that the two cannot differ."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..meta.common import SymInt

NAMESPACE = "normops"
LIBRARY = torch.library.Library(NAMESPACE, "DEF")

SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    list[bool]: "bool[]",
    int: "int",
    int | None: "int?",
    SymInt: "SymInt",
    SymInt | None: "SymInt?",
    list[SymInt]: "SymInt[]",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
}


def define(name: str, signature_of: Callable[..., Any], returns: str) -> Any:
    """Declare an op that takes what `signature_of` takes, and return its overload."""
    arguments: list[str] = []
    for parameter in inspect.signature(signature_of).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in arguments:
            arguments.append("*")
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}".replace("'", '"')
        arguments.append(f"{SCHEMA_TYPES[parameter.annotation]} {parameter.name}{default}")
    # Conservative aliasing stops TorchScript from merging two calls that must draw different masks.
    LIBRARY.define(
        f"{name}({', '.join(arguments)}) -> {returns}",
        alias_analysis="CONSERVATIVE",
        tags=(torch.Tag.pt2_compliant_tag,),
    )
    return getattr(getattr(torch.ops, NAMESPACE), name).default
