"""The private Triton APIs in use. offline.py holds `entry_point` to Triton's own launch."""

import re
from pathlib import Path

import pytest
import torch
import triton
from programs import python
from triton.runtime.jit import JITFunction

import torchnorm_ops
from torchnorm_ops.kernels.runtime import triton_internals


def scale(x_ptr, rows, factor):
    pass


def test_parameter_names():
    kernel = JITFunction(scale, do_not_specialize=["rows"])
    assert triton_internals.parameter_names(kernel) == ["x_ptr", "rows", "factor"]
    assert triton_internals.unspecialized_names(kernel) == ["rows"]


def test_interpreted():
    assert triton_internals.INTERPRETED is not torch.cuda.is_available()


@pytest.mark.parametrize(
    ("knobs", "name", "value"),
    [
        (triton.knobs.runtime, "debug", True),
        (triton.knobs.compilation, "instrumentation_mode", "consan"),
        (triton.knobs.runtime, "launch_enter_hook", print),
        (triton.knobs.runtime.launch_enter_hook, "calls", [print]),
        (triton.knobs.runtime, "launch_exit_hook", print),
        (triton.knobs.runtime.launch_exit_hook, "calls", [print]),
    ],
    ids=["debug", "sanitizer", "hook", "chained hook", "exit hook", "chained exit hook"],
)
def test_is_instrumented(knobs, name, value, monkeypatch):
    assert not triton_internals.is_instrumented()
    monkeypatch.setattr(knobs, name, value)
    assert triton_internals.is_instrumented()


@pytest.mark.cuda
@pytest.mark.parametrize("hook", ["launch_enter_hook", "launch_exit_hook"])
def test_a_profilers_hook_sees_every_launch(hook, monkeypatch):
    x, seen = torch.ones(2, 16, device="cuda"), []
    torch.ops.normops.rms_norm(x)
    monkeypatch.setattr(
        getattr(triton.knobs.runtime, hook), "calls", [lambda data: seen.append(data.get()["name"])]
    )
    for _ in range(2):
        torch.ops.normops.rms_norm(x)
    assert seen == ["norm_forward"] * 2


def test_no_other_module_uses_them():
    private = r"triton\.(runtime|compiler|backends|knobs|_C)|import knobs|\.arg_names|\.packed_metadata"
    users = [
        p.name
        for p in Path(torchnorm_ops.__file__).parent.rglob("*.py")
        if re.search(private, p.read_text("utf-8"))
    ]
    assert users == ["triton_internals.py"]


UNPATCHED = """
import importlib, pkgutil
from triton.runtime import interpreter
owners = [interpreter, *(value for value in vars(interpreter).values() if isinstance(value, type))]
before = [dict(vars(owner)) for owner in owners]
from torchnorm_ops import kernels
for module in pkgutil.walk_packages(kernels.__path__, "torchnorm_ops.kernels."):
    importlib.import_module(module.name)
print(before == [dict(vars(owner)) for owner in owners])
"""


def test_the_package_patches_nothing_in_triton():
    assert python("-c", UNPATCHED, TRITON_INTERPRET="1") == "True\n"
