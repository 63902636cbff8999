"""Laying whole sequences out as a paged cache and new tokens."""

import itertools

import torch

PER_QUERY = ("q", "key_ranges", "query_times")
CACHES = dict(k="k_cache", v="v_cache", key_times="time_cache")


def new_rows(offsets, new):
    ends = offsets[1:].tolist()
    rows = [row for end, count in zip(ends, new, strict=True) for row in range(end - count, end)]
    return torch.tensor(rows, dtype=torch.int64, device=offsets.device)


def junk(like, *shape):
    value = torch.nan if like.is_floating_point() else -(2**62)
    return torch.full(shape, value, dtype=like.dtype, device=like.device)


def paged(whole, new, page_size, padding=0, room=0):
    """From the arguments of `hstu_mha`, those of `paged_hstu_mha` for so many last tokens of each sequence.

    The pages are shuffled. Unused slots, table entries and padding rows hold what would spoil a result.
    Each sequence has pages for `room` more tokens than are cached.
    """
    offsets, device = whole["seq_offsets"], whole["k"].device
    cached = [length - count for length, count in zip(offsets.diff().tolist(), new, strict=True)]
    counts = [-(-(length + room) // page_size) for length in cached]
    ids = torch.randperm(sum(counts) + 2, generator=torch.Generator().manual_seed(0))
    table = torch.full((len(new), max(counts, default=0) + 1), 2**30, dtype=torch.int32)
    for sequence, own in enumerate(ids[:-2].split(counts) if counts else ()):
        table[sequence, : len(own)] = own
    found = {name: value for name, value in whole.items() if name != "max_seq_len"} | dict(
        scaling_seqlen=whole["max_seq_len"],
        seq_offsets=torch.tensor([0, *itertools.accumulate(new)], device=device),
        page_table=table.to(device),
        cache_lengths=torch.tensor(cached, dtype=torch.int64, device=device),
    )
    for name in whole.keys() & CACHES:
        cache = found[CACHES[name]] = junk(whole[name], len(ids), page_size, *whole[name].shape[1:])
        for own, start, length in zip(table, offsets.tolist(), cached, strict=False):
            index = torch.arange(length)
            cache[own[index // page_size], index % page_size] = whole[name][start : start + length]
    for name in whole.keys() & {*PER_QUERY, *CACHES}:
        rows = whole[name][new_rows(offsets, new)]
        found[name] = torch.cat([rows, junk(rows, padding, *rows.shape[1:])])
    return found


def laid_out(cache, order):
    """The same values, with the dimensions stored in that order, and gaps along the outermost."""
    order = [dim for dim in order if dim < cache.dim()]
    stored = cache.permute(order)
    return torch.stack([stored, stored], 1)[:, 1].permute([order.index(dim) for dim in range(cache.dim())])


def request_of(cached, new, device, targets=None, page_size=4, token=(3,), dtype=torch.float32, padding=2):
    """Random bits, so that every byte counts. Each sequence has a spare page, and a last entry of junk."""
    generator = torch.Generator().manual_seed(0)

    def bits(*shape):
        drawn = torch.randint(
            2 if dtype == torch.bool else 256, (*shape, dtype.itemsize), generator=generator
        )
        return drawn.to(device, torch.uint8).view(dtype)[..., 0]

    width = max(map(sum, zip(cached, new, strict=True)), default=0) // page_size + 2
    page_table = torch.randperm(len(new) * width, generator=generator).view(len(new), width)
    page_table[:, -1] = 2**40
    return dict(
        cache=bits(len(new) * width + 1, page_size, *token),
        values=bits(sum(new) + padding, *token),
        seq_offsets=torch.tensor([0, *itertools.accumulate(new)], device=device),
        page_table=page_table.to(device),
        cache_lengths=torch.tensor(cached, dtype=torch.int64, device=device),
        num_targets=None if targets is None else torch.tensor(targets, dtype=torch.int64, device=device),
    )
