"""Arguments of the gather ops, for sequences of any lengths."""

import table
import torch

CONCAT, SPLIT, SLICE, EMBED, SOFTMAX = table.samples(table.GATHER_OPS, ("base",))


def offsets_of(lengths, device):
    return table.offsets_of(torch.tensor(lengths, dtype=torch.int64, device=device))


def moves(left, right, make, device, padding=(0, 0)):
    """The three ops with their arguments. `make` gives that many rows. The slices are the right side."""
    offsets = dict(offsets_left=offsets_of(left, device), offsets_right=offsets_of(right, device))
    rows = sum(left) + padding[0], sum(right) + padding[1]
    slices = dict(
        offsets=offsets["offsets_left"] + offsets["offsets_right"],
        starts=offsets["offsets_left"].diff(),
        out_offsets=offsets["offsets_right"],
    )
    return [
        (CONCAT, dict(values_left=make(rows[0]), values_right=make(rows[1]), **offsets)),
        (SPLIT, dict(values=make(sum(rows)), total_len_left=rows[0], total_len_right=rows[1], **offsets)),
        (SLICE, dict(values=make(sum(rows)), total_len=rows[1], **slices)),
    ]


def embedded(lengths, device, width=8, positions=6, dtype=torch.float32, padding=0, **options):
    data = table.Data((sum(lengths) + padding,), width, dtype, device)
    arguments = dict(
        x=data.rows(), seq_offsets=offsets_of(lengths, device), position_weight=data.randn(positions, width)
    )
    return arguments | table.time_embeddings(data) | options


def sampled(tokens, width, negatives, items, device, dtype=torch.float32, **options):
    data = table.Data(dtype=dtype, device=device)
    return dict(
        queries=data.randn(tokens, width, std=width**-0.25),
        table=data.randn(items, width, std=width**-0.25),
        positives=data.integers(0, items, tokens),
        negatives=data.integers(0, items, tokens, negatives),
        **options,
    )
