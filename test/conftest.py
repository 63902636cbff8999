import os
import shutil
import tempfile
from dataclasses import dataclass, replace

import pytest
import torch

HAS_CUDA = torch.cuda.is_available()

# Triton reads this once, so a process has either the interpreter or the GPU.
if not HAS_CUDA:
    os.environ["TRITON_INTERPRET"] = "1"

import hypothesis  # noqa: E402

from torchnorm_ops.library import kernel_op  # noqa: E402
from torchnorm_ops.ops import gated, norm, residual  # noqa: E402

KERNELS = "cuda" if HAS_CUDA else "interpreter"
kernel_op.INTERPRET = False  # until a test asks for the kernels

# No shrinking: each attempt would compile or interpret kernels.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, phases=[hypothesis.Phase.generate]
)
hypothesis.settings.load_profile("seeded")


@dataclass(frozen=True)
class Backend:
    name: str

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"


def speed_up_the_interpreter():
    """Skips two chores that take most of its time and change no result."""
    from triton.language import core
    from triton.runtime import interpreter

    builder, call = interpreter.interpreter_builder, interpreter.InterpretedFunction.__call__
    builder.options = replace(builder.options, sanitize_overflow=False)  # computed, but only checked in debug

    def call_without_patching_again(function, *args, **kwargs):
        # The launch has patched what ours use. Triton's own use `core`, which the first of them patches.
        patched = function.fn.__module__.startswith("torchnorm_ops") or not core.is_builtin(core.where)
        return function.rewrite()(*args, **kwargs) if patched else call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_without_patching_again


def pytest_configure(config):
    if not HAS_CUDA:
        speed_up_the_interpreter()
    config.addinivalue_line("markers", "cuda: needs a GPU")
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)
    else:  # the workers inherit this
        cache = os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(prefix="inductor-")
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not HAS_CUDA:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    for family in (gated, norm, residual):
        family.forward.replayer.recordings.clear()
        family.backward.replayer.recordings.clear()


@pytest.fixture
def kernels(monkeypatch):
    """The Triton kernels: on the GPU if there is one, else in the interpreter."""
    monkeypatch.setattr(kernel_op, "INTERPRET", not HAS_CUDA)
    return Backend(KERNELS)


@pytest.fixture(params=["reference", KERNELS])
def backend(request):
    return Backend("reference") if request.param == "reference" else request.getfixturevalue("kernels")


@pytest.fixture
def device():
    """Where a user would run: the GPU if there is one."""
    return "cuda" if HAS_CUDA else "cpu"


@pytest.fixture
def poisoned():
    """Makes `torch.empty` return NaN, which exposes outputs and scratch that nothing wrote."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
