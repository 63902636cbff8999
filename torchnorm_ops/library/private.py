"""Private ops: deterministic functions with a fake, a reference and, going forward, a gradient."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..meta.common import Results
from . import sharding
from .compile_cache import tag_compile_cache
from .schema import LIBRARY, define

Implementation = Callable[[Any], Results]  # takes an instance of the op's argument class


class PrivateOp:
    """An op in `torch.ops.normops` whose schema is the fields of a dataclass.

    Calling this object gives what calling the op would, as a tuple. For plain eager tensors it goes
    around the dispatcher, which would double the host time.
    """

    def __init__(self, name: str, arguments: type, returns: str, shard: sharding.Rule | None) -> None:
        self.name, self.arguments, self.shard = name, arguments, shard
        self.overload = define(name, arguments, returns)
        self.result_count = returns.count("Tensor")
        fields = dataclasses.fields(arguments)
        self.tensor_slots = [i for i, field in enumerate(fields) if field.type in (Tensor, Tensor | None)]
        self.scalar_slots = [i for i in range(len(fields)) if i not in self.tensor_slots]
        # Set by `register_gradient`. Without it, autograd differentiates the reference.
        self.record: Callable[..., Results] | None = None

        LIBRARY.impl(name, self._as_kernel(self._execute), "CompositeExplicitAutograd")
        LIBRARY.impl(name, self._as_kernel(self._at_autograd_key), "Autograd")
        for key in internals.TRANSFORM_KEYS:
            LIBRARY.impl(name, self._as_kernel(self._reference), key)
        torch.library.register_fake(self.overload, self._as_kernel(self._fake), lib=LIBRARY)
        torch.library.register_torch_dispatch(
            self.overload, internals.FUNCTIONALIZATION, self._functionalize, lib=LIBRARY
        )

    def fake(self, a: Any) -> Results:
        """Check the arguments, and return results that have everything but values."""
        raise NotImplementedError

    def execute(self, a: Any) -> Results:
        """Compute the results the fastest way."""
        raise NotImplementedError

    def reference(self, a: Any) -> Results:
        """Compute the results with PyTorch ops that can be differentiated and transformed."""
        raise NotImplementedError

    def for_compiler(self, a: Any) -> Implementation | None:
        """What Inductor should trace in place of this op, or None to have it call the op."""
        raise NotImplementedError

    def __call__(self, *args: Any) -> Results:
        tensors = [args[slot] for slot in self.tensor_slots]
        if internals.is_plain_eager(tensors):
            return self._differentiably(self._execute_plain, args)
        if sharding.any_dtensor(tensors):
            return sharding.run_on_shards(self, self.fake, self.shard, self.arguments(*args))
        return self._dispatch(*args)

    def _differentiably(self, run: Callable[..., Results], args: tuple[Any, ...]) -> Results:
        if internals.forward_ad_active():
            return self._reference(*args)
        if torch.is_grad_enabled() and internals.any_requires_grad(*args):
            return self._reference(*args) if self.record is None else self.record(run, args)
        return run(*args)

    def _dispatch(self, *args: Any) -> Results:
        results = self.overload(*args)
        return (results,) if self.result_count == 1 else tuple(results)

    def _as_kernel(self, function: Callable[..., Results]) -> Callable[..., Any]:
        """The dispatcher wants a lone result bare."""
        return (lambda *args: function(*args)[0]) if self.result_count == 1 else function

    def _at_autograd_key(self, *args: Any) -> Results:
        return self._differentiably(self._below_autograd, args)

    def _below_autograd(self, *args: Any) -> Results:
        with internals.below_autograd():
            return self._dispatch(*args)

    def _execute(self, *args: Any) -> Results:
        return self.execute(self.arguments(*args))

    _execute_plain = _execute  # for ordinary tensors that nothing is watching

    def _reference(self, *args: Any) -> Results:
        return self.reference(self.arguments(*args))

    def _fake(self, *args: Any) -> Results:
        tag_compile_cache()  # again, in case the program has set its own tag since the import
        return self.fake(self.arguments(*args))

    def _functionalize(self, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if internals.has_subclass(types):
            return NotImplemented
        a = self.arguments(*args)
        inlined = None if internals.export_keeps_custom_ops() else self.for_compiler(a)
        if inlined is None:
            return mode.__torch_dispatch__(op, types, args, kwargs)
        with mode:
            return self._as_kernel(inlined)(a)
