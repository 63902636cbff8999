"""Running Python programs as a user would, from the repository root."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd=ROOT, succeeds=True, **environment):
    """Returns what it printed."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    path = os.pathsep.join(filter(None, [str(cwd), str(ROOT / "test/support"), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=inherited | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path} | environment,
        text=True,
        capture_output=True,
        timeout=900,
    )
    assert (done.returncode == 0) == succeeds, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout if succeeds else done.stderr


def torchrun(ranks, *arguments, **environment):
    launcher = ("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d")
    return python(
        *launcher,
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        *arguments,
        GLOO_SOCKET_IFNAME="lo",
        **environment,
    )
