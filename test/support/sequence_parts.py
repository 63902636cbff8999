"""Batches whose sequences are each given as three counts: context, history and targets."""

import itertools
from functools import partial

import torch


def batch_of_parts(parts, device, padding=0, dtype=torch.int64):
    """The offsets, the number of tokens, and the counts of context and of targets."""
    offsets = [0, *itertools.accumulate(map(sum, parts))]
    contexts, targets = [part[0] for part in parts], [part[2] for part in parts]
    tensor = partial(torch.tensor, dtype=dtype, device=device)
    return tensor(offsets), offsets[-1] + padding, tensor(contexts), tensor(targets)


def dense_mask(sees, parts, padding=0):
    """[tokens, tokens], with a block for each sequence, written out a pair at a time."""
    blocks = []
    for context, history, targets in parts:
        n = context + history + targets
        pairs = [sees(i, j, context, context + history) for i in range(n) for j in range(n)]
        blocks.append(torch.tensor(pairs, dtype=torch.bool).view(n, n))
    return torch.block_diag(*blocks, torch.zeros(padding, padding, dtype=torch.bool))
