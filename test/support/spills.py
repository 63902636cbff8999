"""Checks the row kernels' registers for an absent H100, at every width that gives other code.

A kernel may spill only a few, and an SM must hold all the programs that a backward grid counts on.
`PYTHONPATH=. python test/support/spills.py [DTYPE [WIDTH...]]` prints what fails.
"""

import functools
import multiprocessing
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import absent_gpu
import torch
import triton
from launches import recorded_launches

from benchmarks import row_cases
from benchmarks.suites import FAMILIES
from torchnorm_ops.kernels.rows.tiling.rules import SM_REGISTERS, WARP_COLUMNS
from torchnorm_ops.kernels.runtime.launcher import ceil_div

H100 = absent_gpu.GPUS["sm_90"]
SM_SHARED_BYTES = 228 * 1024
MOST_SPILLED_BYTES = 128  # for a thread; that much stays in the L1 cache


def launches_of(family, width, dtype):
    """With enough rows to fill a backward grid. Nothing runs, so their memory is never touched."""
    rows = max(2**23 // width // 1024, 1) * 1024
    workload = FAMILIES[family](functools.partial(torch.empty, dtype=row_cases.DTYPES[dtype]), rows, width)
    inputs = [tensor.requires_grad_() for tensor in workload.inputs]
    with recorded_launches(start=False) as launches:
        results = workload.call(torch.ops.normops, *inputs)
        results = [r for r in (results if isinstance(results, (tuple, list)) else [results]) if r is not None]
        torch.autograd.grad(results, inputs, [torch.empty_like(result) for result in results])
    return [launch for launch in launches if launch.name.endswith(("forward", "backward"))]


def code_of(launch):
    """What decides a kernel's code: its tiling, its threads' turns, and whether the last is full."""
    constants, turn = launch.arguments, WARP_COLUMNS * launch.options["num_warps"]
    width, block = constants["WIDTH"], constants["BLOCK"]
    turns = (
        (ceil_div(width, turn), width % turn > 0)
        if width <= block
        else (width > 2 * block, width % block > 0)
    )
    tiling = [constants.get(name) for name in ("ROWS", "BLOCK", "STAGES", "RELOAD", "RUN")]
    return launch.name, constants.get("sums_out_ptr") is None, launch.options["num_warps"], *tiling, *turns


def resources(launch):
    """A thread's registers and spilled bytes, and a program's shared memory."""
    compiled = launch.kernel.warmup(**launch.arguments, **launch.options, grid=launch.grid)
    with tempfile.NamedTemporaryFile() as binary:
        Path(binary.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True
        )
    return *map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()), compiled.metadata.shared


def faults(launch):
    registers, spilled, shared_bytes = resources(launch)
    if spilled > MOST_SPILLED_BYTES:
        yield f"spills {spilled} bytes"
    # An SM has four quarters, each with a quarter of the registers, which it hands out 8 at a time.
    warps = 4 * (SM_REGISTERS // 4 // (32 * 8 * ceil_div(registers, 8)))
    resident = min(warps // launch.options["num_warps"], SM_SHARED_BYTES // (shared_bytes + 1024))
    wanted = ceil_div(launch.grid[0] * launch.grid[1], H100.sms) if "backward" in launch.name else 1
    if resident < wanted:
        yield f"fits {resident} of {wanted} programs: {registers} registers, {shared_bytes} shared bytes"


def check(family, dtype, widths):
    absent_gpu.install("sm_90")
    seen, found = set(), []
    for width in widths:
        for launch in launches_of(family, width, dtype):
            if (code := code_of(launch)) not in seen:
                seen.add(code)
                found += [
                    f"{family}, {dtype}, width {width}: {launch.name} {fault}" for fault in faults(launch)
                ]
    return found


if __name__ == "__main__":
    dtype, *given = sys.argv[1:] or ["bf16"]
    widths = [*map(int, given)] or range(64, 65537, 32)
    job = functools.partial(check, dtype=dtype, widths=widths)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        found = [fault for faults_of_one in pool.map(job, FAMILIES) for fault in faults_of_one]
    print(f"checked {len(FAMILIES) * len(widths)} cases")
    sys.exit("\n".join(found) or None)
