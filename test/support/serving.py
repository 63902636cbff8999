"""A step of serving from a paged cache, as a module to compile or export."""

import itertools

import torch
from compare import assert_same
from torch.export import Dim

ops = torch.ops.normops

PAGES, PAGE_SIZE = 997, 8  # a prime, to find the cache's size in generated code


class Step(torch.nn.Module):
    """Appends k and v and attends, in that order of letters. The two share a tensor, as NVIDIA's do."""

    def __init__(self, order="kav"):
        super().__init__()
        self.order = order

    def forward(self, kv, q, k, v, offsets, table, lengths, targets):
        results = []
        for letter in self.order:
            if letter == "a":
                given = (q * (1 + len(results)), k, v, offsets, kv[:, 0], kv[:, 1], table, lengths)
                results.append(ops.paged_hstu_mha(16, 0.25, *given, num_targets=targets))
            else:
                half = "kv".index(letter)
                ops.append_to_cache(kv[:, half], (k, v)[half], offsets, table, lengths, targets)
        return sum(results)


def step_inputs(cached, new, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    kv = torch.randn(PAGES, 2, PAGE_SIZE, 2, 16, generator=generator)
    qkv = [torch.randn(sum(new) + 1, 2, 16, generator=generator) for _ in range(3)]
    table = torch.randperm(PAGES, generator=generator)[: len(new) * 7].view(-1, 7)
    counts = [torch.tensor(values) for values in ([0, *itertools.accumulate(new)], cached, [1] * len(new))]
    return tuple(tensor.to(device) for tensor in (kv, *qkv, counts[0], table, *counts[1:]))


def assert_steps_as_eager_does(step, device, order="kav"):
    for cached, new in (([9, 30, 0], [5, 0, 20]), ([17, 3, 40, 8, 1], [1, 9, 3, 2, 4])):
        given, want = step_inputs(cached, new, device), step_inputs(cached, new, device)
        torch.testing.assert_close(step(*given), Step(order)(*want))
        assert_same(given, want)
        assert not torch.equal(given[0], step_inputs(cached, new, device)[0])


def exported_step(step, device):
    rows, users = {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}
    shapes = (None, rows, rows, rows, users, users, users, users)
    return torch.export.export(step, step_inputs([4, 5, 6], [3, 4, 5], device), dynamic_shapes=shapes)
