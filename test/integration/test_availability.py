"""Where Triton cannot run the kernels, the ops warn once and run in PyTorch."""

import subprocess
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from programs import python
from triton.backends.nvidia import driver as nvidia

from torchnorm_ops.kernels import runtime
from torchnorm_ops.kernels.runtime import triton_internals
from torchnorm_ops.library import availability, kernel_op


@pytest.fixture
def gpu(monkeypatch):
    """The properties of a GPU on which Triton's driver starts, until a test breaks something."""
    properties = SimpleNamespace(name="Tesla", major=7)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(triton.runtime.driver, "_active", mock.Mock())
    monkeypatch.setattr(triton_internals, "INTERPRETED", False)
    answers = (availability.gpu_runs_kernels, availability._triton_launches)
    for answer in answers:
        answer.cache_clear()
    yield properties
    for answer in answers:
        answer.cache_clear()


def uses_kernels(gpu):
    return kernel_op.uses_kernels(SimpleNamespace(is_cuda=True, dtype=torch.float16, get_device=lambda: gpu))


def assert_declines_with_one_warning(reason, gpus=(0, 1, 0)):
    with pytest.warns(UserWarning, match=f"PyTorch formulas.*({reason})") as caught:
        assert not any(map(uses_kernels, gpus))
    assert len(caught) == 1


def test_a_working_gpu_gets_the_kernels_and_no_warning(gpu, monkeypatch):
    monkeypatch.setenv("CC", "true")  # any compiler that succeeds
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert uses_kernels(0)


@pytest.mark.parametrize(
    "error", [FileNotFoundError("cc"), subprocess.CalledProcessError(1, "cc")], ids=["missing", "failing"]
)
def test_without_a_c_compiler(error, gpu, monkeypatch, tmp_path):
    """Triton's own driver tries to build itself."""
    monkeypatch.setattr(subprocess, "check_call", mock.Mock(side_effect=error))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(nvidia, "library_dirs", list)
    triton.runtime.driver.active.get_current_target.side_effect = nvidia.CudaUtils
    assert_declines_with_one_warning("cc|C compiler")


def test_a_cached_driver_needs_a_compiler_only_if_kernels_do(gpu, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    if hasattr(nvidia, "make_launcher"):  # which writes C for each kernel
        assert_declines_with_one_warning("no-such-compiler")
    else:
        assert uses_kernels(0)


def test_without_triton(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, triton_internals.__name__)
    monkeypatch.delattr(runtime, "triton_internals")
    assert_declines_with_one_warning("import of triton")


def test_a_gpu_too_old_for_triton(gpu):
    gpu.major = 6
    assert_declines_with_one_warning("Tesla is too old", gpus=(0, 0))


def test_the_interpreter_switched_on_too_late(gpu, monkeypatch):
    """It would get bfloat16, which it computes wrongly."""
    monkeypatch.setattr(triton_internals, "INTERPRETED", True)
    assert_declines_with_one_warning("interpreter")


def test_the_interpreter_switch_needs_no_triton(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(sys.modules, "triton", None)
    assert not availability._interpreter_is_on()


WITHOUT_A_COMPILER = """
import warnings, torch, torchnorm_ops
torch.autograd.set_multithreading_enabled(False)  # or Python may exit under autograd's thread, and abort
x = torch.randn(4, 64, device="cuda", requires_grad=True)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for name in ("layer_norm", "rms_norm"):
        y, want = getattr(torch.ops.normops, name)(x, eps=1e-5), getattr(torch, name)(x, [64], eps=1e-5)
        torch.testing.assert_close(*[(t, torch.autograd.grad(t[0, 0], x)) for t in (y, want)])
print(sum("PyTorch formulas" in str(warning.message) for warning in caught))
"""


@pytest.mark.cuda
def test_training_on_a_gpu_without_a_c_compiler(tmp_path):
    assert python("-c", WITHOUT_A_COMPILER, CC="no-such-compiler", TRITON_CACHE_DIR=str(tmp_path)) == "1\n"
