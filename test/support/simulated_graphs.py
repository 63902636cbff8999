"""CUDA graphs on the CPU, with the same traps: a replay repeats the captured ops on the captured tensors."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from examples import graphs


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def aliases(tree):
    """As a graph keeps only addresses, these keep a tensor's memory even if its `data` is replaced."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        written = tensors(
            [given.get(argument.name) for argument in op._schema.arguments if argument.is_write]
        )
        self.overwritten += [(tensor.data, tensor.clone()) for tensor in written]
        result = op(*args, **kwargs)
        if op.namespace != "profiler" and not op.is_view and torch.Tag.inplace_view not in op.tags:
            self.calls.append((op, *aliases((args, kwargs, [] if written else tensors(result)))))
        return result

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for op, args, kwargs, results in self.calls:
                for kept, new in zip(results, tensors(op(*args, **kwargs)), strict=False):
                    kept.data.copy_(new)

    def pool(self):
        return None


@contextlib.contextmanager
def capture(graph, *_, **__):
    """The ops do run, so their writes and random draws are undone afterwards."""
    with torch.random.fork_rng([]), graph:
        yield
    for tensor, before in reversed(graph.overwritten):
        tensor.copy_(before)


def simulate(monkeypatch):
    monkeypatch.setattr(graphs, "_side_stream", lambda _: mock.Mock())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: mock.Mock())
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
