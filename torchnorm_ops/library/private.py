"""Private ops: deterministic functions with a fake, a reference and, going forward, a gradient."""

import abc
import dataclasses
from collections.abc import Callable
from operator import attrgetter
from typing import Any, Generic, TypeVar

import torch

from .. import fields, internals
from ..meta.checks import check_allocated
from . import schema, sharding
from .compile_cache import tag_compile_cache
from .lowering import FORMULA, REFUSED, Form, Lowering, is_exporting_onnx
from .schema import LIBRARY
from .seed import keep_for_backward

Arguments = TypeVar("Arguments")  # a dataclass whose first field is the tensor that chooses the backend
Results = TypeVar("Results", bound=tuple[Any, ...])  # a named tuple


class PrivateOp(abc.ABC, Generic[Arguments, Results]):
    """An op in `torch.ops.normops` whose schema is the fields of those two classes.

    Calling this object gives what calling the op would. For plain eager tensors it goes around the
    dispatcher, which would double the host time.
    """

    def __init__(
        self,
        name: str,
        arguments: type[Arguments],
        results: type[Results],
        lowering: Lowering,
        shard: sharding.Rule | None,
    ) -> None:
        self.name, self.arguments, self.lowering, self.shard = name, arguments, lowering, shard
        self.results: Any = results
        result_names = [p.name for p in schema.parameters_of(results)]
        self._has_one_result = len(result_names) == 1
        self.parameters = schema.private_parameters(arguments)
        self.names = [p.name for p in self.parameters]
        self.tensor_names = [p.name for p in self.parameters if schema.is_tensor(p)]
        if shard is not None and (unknown := shard.names - {*self.tensor_names, *result_names}):
            raise TypeError(
                f"{name} must have the tensors that its sharding names, and lacks {sorted(unknown)}"
            )
        self.overload = schema.define(name, self.parameters, schema.returns_of(results))
        self.first_input = attrgetter(self.names[0])
        self._tensors_of = fields.attributes(self.tensor_names)
        self._seeds_of = fields.attributes([p.name for p in self.parameters if schema.is_seed(p)])
        # Set by `register_gradient`. Without it, autograd differentiates the reference.
        self.with_gradient: Callable[[Callable[[Arguments], Results], Arguments], Results] | None = None

        LIBRARY.impl(name, self._for_dispatcher(self.execute), "CompositeExplicitAutograd")
        LIBRARY.impl(name, self._for_dispatcher(self._at_autograd_key), "Autograd")
        for key in internals.TRANSFORM_KEYS:
            LIBRARY.impl(name, self._for_dispatcher(self._at_transform_key), key)
        torch.library.register_fake(self.overload, self._for_dispatcher(self._at_fake_key), lib=LIBRARY)
        torch.library.register_torch_dispatch(
            self.overload, internals.FUNCTIONALIZATION, self._functionalize, lib=LIBRARY
        )

    @abc.abstractmethod
    def fake(self, a: Arguments) -> Results:
        """Check the arguments, and return results that have everything but values."""

    @abc.abstractmethod
    def execute(self, a: Arguments) -> Results:
        """Compute the results the fastest way."""

    @abc.abstractmethod
    def reference(self, a: Arguments) -> Results:
        """Compute the results with PyTorch ops that can be differentiated and transformed."""

    def __call__(self, a: Arguments) -> Results:
        if internals.is_plain_eager(self._tensors_of(a)):  # with no name for them, so that it can free one
            return self._differentiably(self.execute, a)
        if sharding.any_dtensor(self._tensors_of(a)):
            return sharding.run_on_shards(self, a)
        return self.dispatch(a)

    def seed_of(self, a: Arguments) -> torch.Tensor | None:
        """None unless this call has dropout."""
        return next(iter(self._seeds_of(a)), None)

    def dispatch(self, a: Arguments) -> Results:
        """Call the op in `torch.ops`. Dynamo can trace this."""
        found = self.overload(*[getattr(a, name) for name in self.names])
        return self.results(found) if self._has_one_result else self.results(*found or ())

    def bind(self, *args: Any, **kwargs: Any) -> Arguments:
        """Name the dispatcher's arguments, and fill in the defaults that it leaves out."""
        named = dict(zip(self.names, args, strict=False)) | kwargs
        if "needs" in named:
            named["needs"] = self.results(*named["needs"])
        return self.arguments(**named)

    def _differentiably(self, run: Callable[[Arguments], Results], a: Arguments) -> Results:
        if internals.forward_ad_active():
            return self.reference(a)
        if torch.is_grad_enabled() and internals.any_requires_grad(*self._tensors_of(a)):
            return self.reference(a) if self.with_gradient is None else self.with_gradient(run, a)
        return run(a)

    def _for_dispatcher(self, function: Callable[[Arguments], Results]) -> Callable[..., Any]:
        @internals.not_a_compile_target
        def kernel(*args: Any, **kwargs: Any) -> Any:
            a = self.bind(*args, **kwargs)
            # A freed tensor is not a plain one, so every call with one comes here.
            for name, tensor in zip(self.tensor_names, self._tensors_of(a), strict=True):
                check_allocated(name, tensor)
            results = tuple(function(a))
            return results[0] if self._has_one_result else results or None

        return kernel

    def _at_autograd_key(self, a: Arguments) -> Results:
        keep_for_backward(self.seed_of(a))
        return self._differentiably(self._below_autograd, a)

    def _at_transform_key(self, a: Arguments) -> Results:
        if (functionalizer := internals.functionalizer()) is not None:
            return self._functionalized(a, functionalizer)
        keep_for_backward(self.seed_of(a))
        return self.reference(a)

    def _functionalized(self, a: Arguments, functionalizer: Any) -> Results:
        """Under `torch.func.functionalize`, as in a compile region of torch 2.11 that writes to an input."""
        tensors = dict(
            zip(self.tensor_names, functionalizer.unwrap_tensors(self._tensors_of(a)), strict=True)
        )
        with functionalizer.redispatch_to_next():
            results = self.dispatch(dataclasses.replace(a, **tensors))  # type: ignore[type-var]
        return self.results._make(functionalizer.wrap_tensors(tuple(results)))

    def _below_autograd(self, a: Arguments) -> Results:
        with internals.below_autograd():
            return self.dispatch(a)

    def _at_fake_key(self, a: Arguments) -> Results:
        tag_compile_cache()  # again, in case the program has set its own tag since the import
        return self.fake(a)

    def _functionalize(self, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if internals.has_subclass(types):
            return NotImplemented
        a = self.bind(*args, **kwargs)
        inlined = self._in_its_place(a)
        if inlined is None:
            return mode.__torch_dispatch__(op, types, args, kwargs)
        with mode:
            return self._for_dispatcher(inlined)(*args, **kwargs)

    def _in_its_place(self, a: Arguments) -> Callable[[Arguments], Results] | None:
        """What the graph being traced gets, or None for the op itself."""
        return self.reference if self._form_of(a) is FORMULA else None

    def _form_of(self, a: Arguments) -> Form:
        if (form := self.lowering.current()) is REFUSED:
            raise RuntimeError(
                "torch.onnx.export cannot export ops on jagged sequences: use torch.export and AOTInductor"
            )
        if is_exporting_onnx() and self.seed_of(a) is not None:
            raise RuntimeError(
                "dropout must be off for torch.onnx.export: pass training=False or dropout_p=0"
            )
        return form
