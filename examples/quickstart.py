"""One training step through `layer_norm_mul_dropout`, beside plain PyTorch: error, time and memory."""

import argparse
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import torchnorm_ops  # noqa: F401

Block = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]


def fused(x: Tensor, u: Tensor, weight: Tensor, bias: Tensor, p: float) -> Tensor:
    return torch.ops.normops.layer_norm_mul_dropout(x, u, weight, bias, 1e-5, p, training=True)


def plain(x: Tensor, u: Tensor, weight: Tensor, bias: Tensor, p: float) -> Tensor:
    return F.dropout(F.layer_norm(x, x.shape[-1:], weight, bias, 1e-5) * u, p)


def step(block: Block, inputs: list[Tensor], dy: Tensor, p: float) -> list[Tensor]:
    """Forward and backward. Returns the result and every gradient."""
    x, u, weight, bias = leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    y = block(x, u, weight, bias, p)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy)]


def relative_error(block: Block, inputs: list[Tensor], dy: Tensor) -> float:
    """The worst over the result and the gradients. Dropout is off, since the two draw different masks."""
    exact = step(plain, [tensor.double() for tensor in inputs], dy.double(), 0.0)
    pairs = zip(step(block, inputs, dy, 0.0), exact, strict=True)
    return max(float((got - want).norm() / want.norm()) for got, want in pairs)


def milliseconds(block: Block, inputs: list[Tensor], dy: Tensor, p: float) -> float:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        for _ in range(3):
            step(block, inputs, dy, p)
        if dy.is_cuda:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / 3 * 1e3)
    return statistics.median(times)


def saved_megabytes(block: Block, inputs: list[Tensor], dy: Tensor, p: float) -> float:
    """What the forward keeps alive for the backward, besides its inputs."""
    sizes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        step(block, inputs, dy, p)
    given = {tensor.data_ptr() for tensor in inputs}
    return sum(size for address, size in sizes.items() if address not in given) / 1e6


def main() -> None:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=262144 if device == "cuda" else 4096)
    parser.add_argument("--width", type=int, default=512)
    args = parser.parse_args()
    for flag, value, most in (("--rows", args.rows, sys.maxsize), ("--width", args.width, 2**20)):
        if not 1 <= value <= most:
            parser.error(f"{flag}: must be a whole number from 1 to {most}, got {value}")
    torch.manual_seed(0)
    try:
        x, u, dy = torch.randn(3, args.rows, args.width, device=device, dtype=dtype).unbind()
    except RuntimeError as failure:
        parser.error(f"--rows {args.rows} of --width {args.width} do not fit in memory: {failure}")
    inputs = [x.clone(), u.clone(), *[torch.randn_like(x[0]) for _ in range(2)]]

    blocks: dict[str, Block] = {"PyTorch": plain, "normops": fused}
    if shutil.which(os.environ.get("CXX", "g++")) or shutil.which("clang++"):
        blocks |= {f"{name}, compiled": torch.compile(f, fullgraph=True) for name, f in blocks.items()}
    else:
        print("No C++ compiler, so torch.compile is left out.")

    print(f"{args.rows} x {args.width}, {dtype}, {device}, dropout 0.2: forward and backward")
    print(f"{'':20}{'error':>10}{'time, ms':>12}{'saved, MB':>12}")
    for name, block in blocks.items():
        error, ms = relative_error(block, inputs, dy), milliseconds(block, inputs, dy, 0.2)
        print(f"{name:20}{error:10.1e}{ms:12.2f}{saved_megabytes(block, inputs, dy, 0.2):12.2f}", flush=True)


if __name__ == "__main__":
    main()
