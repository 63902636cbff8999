"""Public ops: thin compositions of private ones, which PyTorch traces and differentiates through."""

import functools
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any, TypeVar

from torch import Tensor

from .. import internals
from ..meta.checks import check_allocated, check_dense
from ..meta.common import Mutated
from . import jit_trace, nested
from .rows import Rows
from .schema import LIBRARY, define, parameters_of

Composite = TypeVar("Composite", bound=Callable[..., Any])


def _by_name(parameters: Sequence[Parameter], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The dispatcher's arguments. It lets None pass as a Tensor, which this refuses."""
    for parameter, value in zip(parameters, args, strict=False):
        if value is None and parameter.annotation in (Tensor, Mutated):
            raise RuntimeError(f"{parameter.name} must be a tensor, got None") from None
    return {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | kwargs


def _check_all_readable(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            check_dense(name, value)
            check_allocated(name, value)


def public_op(
    name: str, returns: str = "Tensor", *, rows: Rows | None = None
) -> Callable[[Composite], Composite]:
    """Register a function as `torch.ops.normops.<name>`, with its signature as the schema.

    A row op declares its `rows`, and then takes jagged tensors.
    """

    def register(composite: Composite) -> Composite:
        parameters = parameters_of(composite)
        if rows is not None and parameters[0].name != rows.per_row[0]:
            raise TypeError(f"{name} must take {rows.per_row[0]} first, got {parameters[0].name}")

        @internals.not_a_compile_target
        def kernel(*args: Any, **kwargs: Any) -> Any:
            try:
                return composite(*args, **kwargs)
            except (AttributeError, RuntimeError):
                # None, or a sparse or freed tensor, can fail ahead of its check or under a private name.
                # Looking only now keeps good calls fast.
                _check_all_readable(_by_name(parameters, args, kwargs))
                raise

        @internals.not_a_compile_target
        def nested_kernel(*args: Any, **kwargs: Any) -> Any:
            arguments = _by_name(parameters, args, kwargs)
            if rows is not None and args[0].is_nested:
                return nested.run_on_values(overload, rows, arguments)
            _check_all_readable(arguments)  # which refuses the nested one

        overload = define(name, parameters, returns)
        for key in ("CompositeImplicitAutograd", *internals.TRANSFORM_KEYS):
            LIBRARY.impl(name, kernel, key)
        LIBRARY.impl(name, nested_kernel, "CompositeImplicitAutogradNestedTensor")
        jit_trace.register(overload, name, parameters, returns)
        return composite

    return register


def layer_and_rms_ops(name: str, returns: str = "Tensor", *, rows: Rows) -> Callable[[Composite], Composite]:
    """Register a function once for each value of its first parameter, `center`. The name has a `{}`."""

    def register(composite: Composite) -> Composite:
        for norm, center in (("layer", True), ("rms", False)):
            public_op(name.format(norm), returns, rows=rows)(functools.partial(composite, center))
        return composite

    return register
