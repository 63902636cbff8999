"""What the training examples share: their flags, and running on one process or under `torchrun`."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

import torchnorm_ops  # noqa: F401

from . import plain

Batch = TypeVar("Batch", bound=Sequence[Any] | torch.Tensor)


def whole_number(least: int, most: int = sys.maxsize) -> Callable[[str], int]:
    def number(text: str) -> int:
        with contextlib.suppress(ValueError):
            if least <= int(text) <= most:
                return int(text)
        raise argparse.ArgumentTypeError(f"must be a whole number from {least} to {most}, got {text}")

    return number


def fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to below 1, got {text}")
    return float(text)


def parse_flags(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """The parser's own flags, and those that the examples share."""
    parser.add_argument("--plain", action="store_true", help="train the plain-PyTorch twin")
    parser.add_argument("--fsdp", action="store_true", help="under torchrun, use FSDP2 in place of DDP")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--seed", type=whole_number(-(2**63), 2**64 - 1), default=0)  # what PyTorch takes
    args = parser.parse_args()
    if args.fsdp and "LOCAL_RANK" not in os.environ:
        parser.error(f"--fsdp needs torchrun, as in: torchrun --nproc-per-node 2 -m {__package__}.gpt --fsdp")
    return args


def ops(use_plain: bool) -> Any:
    return plain if use_plain else torch.ops.normops


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    def share(self, batch: Batch) -> Batch:
        return batch[self.rank :: self.size]  # type: ignore[return-value]

    def report(self, line: str) -> None:
        if self.rank == 0:
            print(line)

    def seed_masks(self, seed: int) -> None:
        """Give each rank its own dropout masks, once all have drawn the same weights."""
        torch.manual_seed((seed + self.rank) % 2**64)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda")

    def wrap(self, model: nn.Module, fsdp: bool) -> nn.Module:
        """The model on this rank's device, with its gradients averaged over the ranks."""
        model.to(self.device)
        if not dist.is_initialized():
            return model
        if not fsdp:
            return nn.parallel.DistributedDataParallel(model)
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh(self.device.type, (self.size,))
        for module in (*model.get_submodule("layers").children(), model):
            fully_shard(module, mesh=mesh)
        return model


@contextlib.contextmanager
def join(device: str) -> Iterator[World]:
    """The process group if `torchrun` started this program, else a world of one."""
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("--device cuda needs a GPU, and PyTorch finds none")
    if "LOCAL_RANK" not in os.environ:
        yield World(torch.device(device))
        return
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    try:
        yield World(torch.device(device), dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
