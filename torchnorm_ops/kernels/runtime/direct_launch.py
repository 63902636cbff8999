"""Starting a compiled kernel without Triton's lookup, which takes longer than a small kernel runs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ... import codegen, internals
from . import triton_internals
from .device import Device

_TEMPLATE = """
def launch(grid, {names}):
    {read_addresses}
    if {same_kernel} and not is_instrumented():
        start(*grid, 1, current_stream(gpu), *handles, {values})
    else:
        otherwise(grid, {keywords})
"""


def why_not_direct(device: Device) -> str | None:
    if not device.nvidia:  # for AMD, Triton also looks at the size of a tensor's storage
        return "the GPU is not NVIDIA's"
    if not triton_internals.is_tested_release():
        return "it is untested with this release of Triton"
    return "Triton is debugging or has a launch hook" if triton_internals.is_instrumented() else None


def _same_kernel(addresses: dict[str, int], integers: dict[str, int], unspecialized: list[str]) -> str:
    """Source for "Triton's NVIDIA backend would compile the same kernel as for these values"."""
    specialized = {name: value for name, value in integers.items() if name not in unspecialized}
    remainders = {name: value % 16 for name, value in (addresses | specialized).items()}
    aligned = " | ".join(name for name, remainder in remainders.items() if not remainder)
    conditions = [f"({aligned}) & 15 == 0"] if aligned else []
    conditions += [f"{name} & 15" for name, remainder in remainders.items() if remainder]
    conditions += [
        f"{name} {'==' if value == 1 else '!='} 1" for name, value in specialized.items() if value % 16
    ]
    for name, value in integers.items():
        conditions.append(f"{'' if -(2**31) <= value < 2**31 else 'not '}-2**31 <= {name} < 2**31")
    return " and ".join(conditions) or "True"


def direct_launch(
    kernel: Any,
    compiled: Any,
    example: dict[str, Any],
    *,
    constants: dict[str, Any],
    gpu: int | None,
    otherwise: Callable[..., None],
) -> Callable[..., None]:
    """What launches `compiled` for arguments like the `example`, and calls `otherwise` for others."""
    tensors = {name: f"{name}_address" for name, value in example.items() if isinstance(value, Tensor)}
    addresses = {address: example[name].data_ptr() for name, address in tensors.items()}
    integers = {name: value for name, value in example.items() if isinstance(value, int)}
    source = _TEMPLATE.format(
        names=", ".join(example),
        read_addresses="; ".join(f"{address} = {name}.data_ptr()" for name, address in tensors.items()),
        same_kernel=_same_kernel(addresses, integers, triton_internals.unspecialized_names(kernel)),
        values=", ".join(tensors.get(name, name) for name in triton_internals.parameter_names(kernel)),
        keywords=", ".join(f"{name}={name}" for name in example),
    )
    start, handles = triton_internals.entry_point(compiled)
    scope = dict(
        constants,
        compiled=compiled,  # Triton unloads a kernel that nothing holds
        start=start,
        handles=handles,
        gpu=gpu,
        current_stream=internals.current_cuda_stream,
        is_instrumented=triton_internals.is_instrumented,
        otherwise=otherwise,
    )
    return codegen.define("launch", source, scope)
