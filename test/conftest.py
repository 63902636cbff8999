import faulthandler
import functools
import gc
import itertools
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass

import pytest
import torch

HAS_CUDA = torch.cuda.is_available()

# Triton reads this once, so a process has either the interpreter or the GPU.
if not HAS_CUDA:
    os.environ["TRITON_INTERPRET"] = "1"

# So that a failed assertion in one of these shows its values, as in a test.
pytest.register_assert_rewrite(
    "attention_checks", "derivatives", "dropouts", "jagged", "saved_programs", "serving"
)

import hypothesis  # noqa: E402
import interpreter  # noqa: E402
import launches  # noqa: E402
import triton.language as tl  # noqa: E402
from table import KERNEL_OPS, REPRESENTATIVES  # noqa: E402

from torchnorm_ops import internals  # noqa: E402
from torchnorm_ops.kernels.attention.bias import tables as bias_tables  # noqa: E402
from torchnorm_ops.kernels.attention.work import tiling as attention_tiling  # noqa: E402
from torchnorm_ops.library import kernel_op  # noqa: E402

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


def pytest_configure(config):
    if not HAS_CUDA:
        interpreter.patch()
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)
    else:  # the workers inherit this
        cache = os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(prefix="inductor-")
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # or each process starts several more to test the CPU
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


def is_representative(case, chosen):
    """Whether a case of a `crossing` has a representative op, and only parameters that the mark chose."""
    parameters = case.callspec.params
    if "sample" in parameters and parameters["sample"].name not in chosen.get("ops", REPRESENTATIVES):
        return False
    return all(parameters[name] in values for name, values in chosen.items() if name != "ops")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Leaves a crossing's representative cases in the quick tier, and marks the others for `release`."""
    cases = yield
    if isinstance(cases, list) and cases and (mark := cases[0].get_closest_marker("crossing")):
        others = [case for case in cases if not is_representative(case, mark.kwargs)]
        assert len(others) < len(cases), f"{cases[0].originalname} has no case in the quick tier"
        for case in others:
            case.add_marker("release")
    return cases


@pytest.hookimpl(trylast=True)  # after `-m` has chosen
def pytest_collection_modifyitems(items):
    """The longest tests start early. A worker takes two at a time, so each is paired with a short one."""

    def is_long(item):
        return item.get_closest_marker("release") and not item.get_closest_marker("crossing")

    long, short = filter(is_long, items), itertools.filterfalse(is_long, items)
    items[:] = filter(None, itertools.chain.from_iterable(itertools.zip_longest(long, short)))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all of PyTorch


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not HAS_CUDA:
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A worker that has lost the GPU would fail all the remaining tests. If it exits, it is replaced."""
    outcome = yield
    if torch.cuda.is_initialized() and hasattr(item.config, "workerinput"):
        try:
            torch.cuda.synchronize()
        except torch.AcceleratorError:
            os._exit(1)
    return outcome


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.cuda.empty_cache()  # the workers share one GPU, and some tests take gigabytes
    for op in KERNEL_OPS:
        op.prepared.clear()


@pytest.fixture
def bias_grids(monkeypatch):
    """The interpreter's time goes by the program, so the bias's kernels get few. test_bias.py keeps all."""
    if not HAS_CUDA:
        monkeypatch.setattr(bias_tables, "CELLS_A_PROGRAM", tl.constexpr(bias_tables.CELLS.value // 4))
        monkeypatch.setattr(bias_tables, "_PROGRAMS", 2)
        monkeypatch.setattr(attention_tiling, "table_gradients_grid", lambda *_: (1, 3))


@pytest.fixture
def kernels(request, monkeypatch, bias_grids):
    """The Triton kernels: on the GPU if there is one, else in the interpreter."""
    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    if not HAS_CUDA and parameters.get("dtype") == torch.bfloat16:
        pytest.skip("the interpreter has no bfloat16")
    monkeypatch.setattr(kernel_op, "INTERPRET", not HAS_CUDA)
    return Backend(KERNELS)


@pytest.fixture
def traced_kernels(monkeypatch, bias_grids):
    """The kernels inside compiled graphs and packages. Without a GPU, those call the interpreter."""
    if HAS_CUDA:
        yield Backend(KERNELS)
        return
    monkeypatch.setattr(kernel_op, "uses_kernels", lambda _: True)
    with launches.as_custom_ops():
        yield Backend(KERNELS)


@pytest.fixture(params=["reference", KERNELS])
def backend(request):
    return Backend("reference") if request.param == "reference" else request.getfixturevalue("kernels")


@pytest.fixture
def device():
    """Where a user would run: the GPU if there is one."""
    return "cuda" if HAS_CUDA else "cpu"


@pytest.fixture
def fill_new_memory(monkeypatch):
    """Takes the value that the ops' new floats start with. Integers start as `integer`, or the largest."""

    def fill(value, integer=None):
        def full(shape, dtype, device):
            if dtype.is_floating_point:
                return torch.full(shape, value, dtype=dtype, device=device)
            start = torch.iinfo(dtype).max if integer is None else integer
            return torch.full(shape, start, dtype=dtype, device=device)

        monkeypatch.setattr(kernel_op, "empty_on", lambda device: functools.partial(full, device=device))
        monkeypatch.setattr(internals, "empty_on_current_gpu", functools.partial(full, device="cuda"))

    return fill


@pytest.fixture
def disarmed():
    """The kernels run on after a failed assertion, as some of their programs do before a GPU stops."""
    with launches.without_assertions():
        yield


@pytest.fixture
def poisoned(fill_new_memory):
    """New memory holds NaN, which exposes outputs and scratch that nothing wrote."""
    fill_new_memory(torch.nan)
    torch.use_deterministic_algorithms(True, warn_only=True)  # does the same for `torch.empty`
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def ends_if_it_hangs():
    """A kernel that waits on a barrier forever would block the process out of Python's reach."""
    faulthandler.dump_traceback_later(240, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()
