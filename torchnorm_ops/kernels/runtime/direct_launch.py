"""Starting a compiled kernel without Triton's lookup, which takes longer than a small kernel runs.

That serves the usual arguments, for all of which Triton compiles the same kernel: integers that fit 32 bits,
and addresses and specialized integers that divide by 16.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ... import codegen, internals
from . import triton_internals

_IS_USUAL = """
def is_usual({names}):
    return {usual}
"""
_LAUNCH = """
def launch(grid, {names}):
    if {usual}:
        start(*grid, 1, current_stream(gpu), *handles, {values})
    else:
        through_triton(grid, {keywords})
"""


def direct_launch(
    kernel: Any,
    compiled: Any,
    example: dict[str, Any],
    *,
    constants: dict[str, Any],
    gpu: int | None,
    through_triton: Callable[..., Any],
) -> Callable[..., None] | None:
    """What launches with arguments like the `example` that Triton `compiled` for. None if that is unusual."""
    addresses = {name: f"{name}_address" for name, value in example.items() if isinstance(value, Tensor)}
    integers = [name for name, value in example.items() if isinstance(value, int)]
    aligned = [f"({address} := {name}.data_ptr())" for name, address in addresses.items()]
    aligned += [name for name in integers if name not in triton_internals.unspecialized_names(kernel)]
    fit = [f"-2**31 <= {name} < 2**31" for name in integers]
    pieces = dict(
        names=", ".join(example),
        usual=" and ".join([f"({' | '.join(aligned)}) & 15 == 0", *fit, "not is_instrumented()"]),
        values=", ".join(addresses.get(name, name) for name in triton_internals.parameter_names(kernel)),
        keywords=", ".join(f"{name}={name}" for name in example),
    )
    start, handles = triton_internals.entry_point(compiled)
    scope = dict(
        constants,
        start=start,
        handles=handles,
        gpu=gpu,
        current_stream=internals.current_cuda_stream,
        is_instrumented=triton_internals.is_instrumented,
        through_triton=through_triton,
    )
    if not codegen.define("is_usual", _IS_USUAL.format(**pieces), scope)(**example):
        return None
    return codegen.define("launch", _LAUNCH.format(**pieces), scope)
