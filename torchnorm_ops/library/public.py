"""Public ops: thin compositions of private ones, which PyTorch traces and differentiates through."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from .. import internals
from .schema import LIBRARY, define, parameters_of

Composite = TypeVar("Composite", bound=Callable[..., Any])


def public_op(name: str, returns: str = "Tensor") -> Callable[[Composite], Composite]:
    """Register a function as `torch.ops.normops.<name>`, with its signature as the schema."""

    def register(composite: Composite) -> Composite:
        parameters = parameters_of(composite)

        @internals.not_a_compile_target
        def kernel(*args: Any, **kwargs: Any) -> Any:
            try:
                return composite(*args, **kwargs)
            except AttributeError:
                # The dispatcher lets None pass as a Tensor. Looking only now keeps good calls fast.
                for parameter, value in zip(parameters, args, strict=False):
                    if value is None and parameter.annotation is Tensor:
                        raise RuntimeError(f"{parameter.name} must be a tensor, got None") from None
                raise

        define(name, parameters, returns)
        for key in ("CompositeImplicitAutograd", *internals.TRANSFORM_KEYS):
            LIBRARY.impl(name, kernel, key)
        return composite

    return register
