"""Context parallelism: causal attention over one history that is split among the ranks.

    torchrun --nproc-per-node 2 -m examples.context_parallel

The history is cut into two runs for each rank. A rank holds one from each end, so that all ranks have equally
many scores to compute. It gathers every rank's keys and values, and each run attends to those up to its end.
"""

import argparse
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import training


def own_runs(rank: int, ranks: int) -> tuple[int, int]:
    return rank, 2 * ranks - 1 - rank


def share(whole: Tensor, rank: int, ranks: int) -> Tensor:
    """A rank's rows. Padding at the end can make up the length, since the causal mask hides it."""
    if whole.size(0) % (2 * ranks):
        raise ValueError(f"the history's length must be a multiple of {2 * ranks}, got {whole.size(0)}")
    runs = whole.tensor_split(2 * ranks)
    return torch.cat([runs[run] for run in own_runs(rank, ranks)])


def _runs_by_rank(whole: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Each rank's early run, and each rank's late one."""
    runs, ranks = list(whole.tensor_split(2 * dist.get_world_size())), dist.get_world_size()
    return runs[:ranks], runs[ranks:][::-1]


class _Gather(torch.autograd.Function):
    """The inverse of `share`. Every rank has a part of each row's gradient."""

    @staticmethod
    def forward(ctx: Any, own: Tensor) -> Tensor:
        whole = own.new_empty(dist.get_world_size() * own.size(0), *own.shape[1:])
        for targets, run in zip(_runs_by_rank(whole), own.contiguous().tensor_split(2), strict=True):
            dist.all_gather(targets, run)
        return whole

    @staticmethod
    def backward(ctx: Any, dwhole: Tensor) -> Tensor:
        down = dwhole.new_empty(dwhole.size(0) // dist.get_world_size(), *dwhole.shape[1:])
        for run, parts in zip(down.tensor_split(2), _runs_by_rank(dwhole.contiguous()), strict=True):
            dist.reduce_scatter(run, parts)
        return down


def attend_as_rank(
    rank: int, ranks: int, divisor: int, alpha: float, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """For a rank's queries, given the keys and values of the whole history."""
    outs = []
    for run, queries in zip(own_runs(rank, ranks), q.tensor_split(2), strict=True):
        end = (run + 1) * queries.size(0)
        offsets = end * torch.arange(2, device=q.device)
        outs.append(torch.ops.normops.delta_hstu_mha(divisor, alpha, queries, k[:end], v[:end], offsets))
    return torch.cat(outs)


def split_attention(divisor: int, alpha: float, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """This rank's `share` of causal `hstu_mha`, from its share of q, k and v."""
    if q.size(0) % 2:
        raise ValueError(f"q must have two runs of equal length, got {q.size(0)} rows")
    whole_k, whole_v = _Gather.apply(k), _Gather.apply(v)
    return attend_as_rank(dist.get_rank(), dist.get_world_size(), divisor, alpha, q, whole_k, whole_v)


def largest_error(tokens: int, world: training.World) -> float:
    """Of this rank's result and gradients, relative to those of one process."""
    torch.manual_seed(0)
    *whole, dout = torch.randn(4, tokens, 2, 32, device=world.device)
    *own, own_dout = [share(tensor, world.rank, world.size) for tensor in (*whole, dout)]
    for tensor in (*whole, *own):
        tensor.requires_grad_()
    whole_out = torch.ops.normops.hstu_mha(tokens, 0.2, *whole, tokens * torch.arange(2, device=world.device))
    own_out = split_attention(tokens, 0.2, *own)
    got = torch.cat([own_out, *torch.autograd.grad(own_out, own, own_dout)], 1)
    want = torch.cat([whole_out, *torch.autograd.grad(whole_out, whole, dout)], 1)
    return ((got - share(want, world.rank, world.size)).abs().max() / want.abs().max()).item()


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    with training.join("cuda" if torch.cuda.is_available() else "cpu") as world:
        if not dist.is_initialized():
            raise SystemExit(f"this needs torchrun, as in: torchrun --nproc-per-node 2 -m {__spec__.name}")
        error = torch.tensor(largest_error(300 * world.size, world), device=world.device)
        dist.all_reduce(error, dist.ReduceOp.MAX)
        world.report(
            f"{world.size} ranks against one process, gradients included: relative error {error:.1e}"
        )


if __name__ == "__main__":
    main()
