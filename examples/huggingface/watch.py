"""Watches the ops of a probed call, for steps that do nothing at a probe's small sizes."""

from collections.abc import Collection
from typing import Any

from torch.overrides import TorchFunctionMode

# Whatever these compute on small inputs, they compute on large ones. A comparison or a top-k need not.
SIZE_BLIND = {
    *("get", "set", "len", "size", "dim", "numel", "is_floating_point", "is_contiguous", "promote_types"),
    *("getitem", "view", "reshape", "flatten", "unflatten", "transpose", "permute", "movedim", "squeeze"),
    *("unsqueeze", "expand", "expand_as", "repeat_interleave", "chunk", "split", "unbind", "cat", "concat"),
    *("concatenate", "stack", "contiguous", "clone", "empty_like"),
    *("to", "type", "type_as", "float", "double", "half", "bfloat16"),
    *("add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "div", "truediv", "neg", "pow"),
    *("addcmul", "linear", "silu", "gelu", "sigmoid", "tanh"),
}


class Watcher(TorchFunctionMode):
    """Keeps the first objection. With no `allowed` names, it objects only to cuts."""

    def __init__(self, allowed: Collection[str] | None) -> None:
        super().__init__()
        self.allowed, self.objection = allowed, ""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", "").strip("_"), kwargs or {}
        if self.allowed is not None and name not in self.allowed:
            self.objection = self.objection or f"it calls `{name}`"
        if _cuts_an_earlier_dimension(name, args, kwargs):
            self.objection = self.objection or "it treats some rows apart from the others"
        return function(*args, **kwargs)


def _cuts_an_earlier_dimension(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in ("getitem", "setitem"):
        index = list(args[1]) if isinstance(args[1], tuple) else [args[1]]
        index = [part for part in index if part is not None]
        reaches_the_last = any(part is Ellipsis for part in index) or len(index) == args[0].ndim
        earlier = index[:-1] if reaches_the_last else index
        return any(isinstance(part, slice) and part != slice(None) for part in earlier)
    if name in ("split", "narrow") and args:
        given = dict(zip(("size", "dim") if name == "split" else ("dim",), args[1:], strict=False)) | kwargs
        return given.get("dim", 0) not in (-1, args[0].ndim - 1)
    return False
