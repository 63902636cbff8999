"""Compiling the kernels for a GPU that is not there. Needs a process without TRITON_INTERPRET."""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import table
import torch
import triton
from compare import run
from triton.backends.compiler import GPUTarget

from torchnorm_ops.kernels import device, launcher
from torchnorm_ops.library import kernel_op

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), device.Device(108, 166912, 32, nvidia=True, hopper=False)),
    "sm_86": (GPUTarget("cuda", 86, 32), device.Device(84, 101376, 32, nvidia=True, hopper=False)),
    "sm_90": (GPUTarget("cuda", 90, 32), device.Device(132, 232448, 32, nvidia=True, hopper=True)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), device.Device(304, 65536, 16, nvidia=False, hopper=False)),
}
# AOTInductor turns a kernel's arguments into C++ variables. These are the keywords that Python allows.
CPP_KEYWORDS = {
    "auto", "case", "char", "const", "default", "delete", "do", "double", "export", "extern", "float",
    "inline", "int", "long", "new", "operator", "private", "public", "register", "short", "signed", "static",
    "switch", "template", "this", "union", "unsigned", "virtual", "void",
}  # fmt: skip


@contextlib.contextmanager
def recorded_launches(name):
    """Send CPU tensors to the kernels as if they were on that GPU, and list the launches instead."""
    target, gpu = TARGETS[name]
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: name, get_current_stream=lambda _: 0
        )
    )
    launches = []
    with (
        mock.patch.object(launcher, "run", launches.append),
        mock.patch.object(device, "describe", lambda _: gpu),
        mock.patch.object(kernel_op, "uses_kernels", lambda _: True),
    ):
        yield launches


def compile_launch(launch):
    return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)


def written_according_to_inductor(launch):
    from torch._higher_order_ops import triton_kernel_wrap as wrap

    named = dict(zip(launch.kernel.arg_names, launch.arguments, strict=True))
    if "OVERLAP" in named:
        named["OVERLAP"] = False  # as in any traced launch
    if hasattr(wrap, "identify_mutated_tensors"):
        return set(wrap.identify_mutated_tensors(launch.kernel, named, {}))
    return {
        access.name for access in wrap.identify_accessed_tensors(launch.kernel, named, {}).read_writes.writes
    }


def launches_of(samples, name, *shape, **options):
    with recorded_launches(name) as launches:
        for sample in samples:
            run(sample, sample(*shape, **options))
    return launches


def large_attention_launches(name):
    with recorded_launches(name) as launches:
        for size, tokens, dtype in (
            (128, 4096, torch.bfloat16),
            (256, 512, torch.bfloat16),
            (256, 512, torch.float32),
        ):
            q = torch.empty(tokens, 1, size, dtype=dtype, requires_grad=True)
            torch.ops.normops.hstu_mha(tokens, 1.0, q, q, q, torch.tensor([0, tokens])).sum().backward()
    return launches


def main(name):
    """Prints how many kernels compiled, fit the GPU and, on sm_90, look to Inductor as they should."""
    entries = (
        "layer_norm_mul_dropout",
        "group_norm_mul_dropout",
        "swish_layer_norm",
        "dropout_add_rms_norm_subset",
    )
    rich = table.samples([table.entry(entry) for entry in entries], ("rich",))
    # sm_80 and sm_86 get the same code, so the one with less shared memory takes the large tiles.
    launches = []
    if name != "sm_80":
        launches += large_attention_launches(name) + launches_of(rich[:1], name, (2,), 8192)
    if name == "sm_90":  # narrow vectors need shared memory of their own, beside a pipeline that fills it
        launches += launches_of(rich[:1], name, (2,), 5004, dtype=torch.bfloat16)
    if name != "sm_86":
        others = ("dropout_add_layer_norm_parallel_residual", "hstu_mha", "delta_hstu_mha")
        rich += table.samples([table.entry(entry) for entry in others], ("rich",))
        launches += launches_of(rich, name, (16,), 300, dtype=torch.bfloat16)
        launches += launches_of(rich[2:3], name, (2,), 40000, dtype=torch.float16)
    for launch in launches:
        assert compile_launch(launch).metadata.shared <= TARGETS[name][1].shared_bytes, launch.constants
        assert not CPP_KEYWORDS & {*launch.kernel.arg_names}, launch.kernel
        if name == "sm_90":  # an input that Inductor takes to be written is copied, or breaks the graph
            written = written_according_to_inductor(launch)
            assert written and not written & inputs_of(launch.kernel), (launch.kernel, written)
    print(len(launches))


def inputs_of(kernel):
    first_output = {
        "norm_forward": "y_ptr", "gated_forward": "y_ptr", "residual_forward": "out_ptr",
        "norm_backward": "dx_ptr", "gated_backward": "dx_ptr", "residual_backward": "dx0_ptr",
    }  # fmt: skip
    names, name = kernel.arg_names, kernel.fn.__name__
    if name in first_output:
        return {*names[: names.index(first_output[name])], "survey_in"}
    outputs = {"plan_ptr"} if name == "attention_plan" else {"out_ptr", "dq_ptr", "dk_ptr", "dv_ptr"}
    return set(names) - outputs - {"first_total", "second_total"}


if __name__ == "__main__":
    main(sys.argv[1])
