"""Every private Triton API that the package uses, so that a new release breaks one file only."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton
from triton import knobs
from triton.runtime import build

INTERPRETED: bool = knobs.runtime.interpret

_runtime, _compilation = knobs.runtime, knobs.compilation


def is_tested_release() -> bool:
    """Whether its rules for when to compile again are known to be those that `direct_launch.py` copies."""
    return triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))


def name_of(kernel: Any) -> str:
    return kernel.fn.__name__


def parameter_names(kernel: Any) -> list[str]:
    return kernel.arg_names


def unspecialized_names(kernel: Any) -> list[str]:
    """The integer parameters of which Triton notes only whether they fit 32 bits."""
    return kernel.do_not_specialize


def is_instrumented() -> bool:
    """Whether debugging, a sanitizer or a profiler's hook needs Triton to see each launch."""
    try:
        has_hook = _runtime.launch_enter_hook.calls or _runtime.launch_exit_hook.calls
    except AttributeError:  # a program has replaced a chain of hooks with its own hook, or with None
        hooks = (_runtime.launch_enter_hook, _runtime.launch_exit_hook)
        has_hook = any(getattr(hook, "calls", hook) for hook in hooks)
    return bool(has_hook or _runtime.debug or _compilation.instrumentation_mode)


def entry_point(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """What starts a compiled kernel, and its handles. It does nothing if the grid is empty.

    It takes the grid's three sizes, a stream, the handles, and every argument, with addresses for tensors.
    """
    run, no_hooks, no_scratch = compiled.run, (None, None, None), (None, None)
    if triton.__version__.startswith("3.6.") and not run.global_scratch_size + run.profile_scratch_size:
        # The C function behind `run`, which would only add the scratch memory.
        options = (run.launch_cooperative_grid, run.launch_pdl)
        return run.launch, (compiled.function, *options, *no_scratch, compiled.packed_metadata, *no_hooks)
    return run, (compiled.function, compiled.packed_metadata, *no_hooks)


def build_launcher() -> None:
    """Raises unless Triton has, or can compile, the C code that starts kernels."""
    triton.runtime.driver.active.get_current_target()
    if triton.__version__.startswith("3.6."):
        # Each kernel needs C code of its own, so a driver that came from Triton's cache proves nothing.
        with tempfile.TemporaryDirectory() as folder:
            (source := Path(folder, "probe.c")).write_text("#include <Python.h>\n")
            build._build(
                "probe", str(source), folder, library_dirs=[], include_dirs=[], libraries=[], ccflags=[]
            )
