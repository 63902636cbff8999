"""Arguments for the attention ops: a batch, its key ranges and its biases."""

import itertools

import oracle
import table
import torch

from examples.recommender.bias import TIME_BOUNDARIES

MHA, DELTA = table.Sample(table.entry("hstu_mha")), table.Sample(table.entry("delta_hstu_mha"))
PAGED = table.Sample(table.entry("paged_hstu_mha"))
LAYER, LAST_ROWS = table.entry("hstu_layer"), table.entry("hstu_layer", "-last_rows")


INT64 = torch.iinfo(torch.int64)


NOW = 1_798_000_000 * 10**9  # in nanoseconds
BOUNDARIES = {
    "the paper's": TIME_BOUNDARIES,
    "none": [],
    "one": [1000],
    "powers of two": [2**k for k in range(63)],
    "just below and above them": sorted(2**k + (-1) ** k for k in range(3, 63)),
    "repeated and negative": [INT64.min, -5, 0, 0, 7, 7, 7, 2**40, 2**40, INT64.max],
    "every hour": [3600 * 10**9 * k for k in range(1, 1025)],
    "neighbors": [5, 2**60, 2**60 + 1, 2**60 + 2],
}


def batch(lengths, device, targets=None, padding=0, heads=1, sizes=(16, 16), dtype=torch.float16, **options):
    generator, tokens = torch.Generator(device).manual_seed(0), sum(lengths) + padding
    q, k, v = [
        torch.randn(tokens, heads, size, generator=generator, device=device).to(dtype)
        for size in (sizes[0], *sizes)
    ]
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=device)
    targets = None if targets is None else torch.tensor(targets, device=device, dtype=torch.int64)
    return dict(
        max_seq_len=16,
        alpha=sizes[0] ** -0.5,
        q=q,
        k=k,
        v=v,
        seq_offsets=offsets,
        num_targets=targets,
        **options,
    )


def with_biases(arguments, reach=20, boundaries=TIME_BOUNDARIES, dtype=torch.float32):
    data, tokens = table.Data(dtype=dtype, device=arguments["k"].device), len(arguments["k"])
    times = NOW + data.randn(tokens + 1, mean=3, std=3, dtype=torch.float32).exp().long().cumsum(0)
    return arguments | dict(
        position_bias=data.randn(2 * reach + 1),
        time_bias=data.randn(len(boundaries) + 1),
        time_boundaries=torch.tensor(boundaries, dtype=torch.int64, device=data.device),
        query_times=times[1:],
        key_times=times[:-1],
    )


def last_queries(whole, counts, padding=0):
    """From the arguments of `hstu_mha`, those of `delta_hstu_mha` for so many of each sequence's rows."""
    rows = oracle.last_rows(whole["seq_offsets"], counts)
    names = whole.keys() & {"q", "key_ranges", "query_times"}
    arguments = whole | {name: oracle.padded_to(len(rows) + padding, whole[name][rows]) for name in names}
    arguments["delta_q"] = arguments.pop("q")
    arguments["delta_q"][len(rows) :] = 1
    return arguments | dict(query_offsets=table.offsets_of(rows.new_tensor(counts)))


def indices(arguments):
    """Each row's index in its sequence. The padding counts as one more."""
    offsets = arguments["seq_offsets"]
    rows = torch.arange(len(arguments["k"]), device=offsets.device)
    return rows - offsets[torch.bucketize(rows, offsets, right=True) - 1]


def as_ranges(*pairs):
    return torch.stack([torch.stack(pair, 1) for pair in pairs], 1)


def random_ranges(i, count, seed, edge=16):
    """Each is fixed, follows its query or is drawn for every row. Their ends lie near multiples of `edge`."""
    generator = torch.Generator().manual_seed(seed)

    def draw(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator).to(i.device)

    def pair():
        shape = [(1,), (1,), i.shape][draw(0, 3)]
        start = i * draw(0, 2) + edge * draw(-4, 4, *shape) + draw(-1, 2, *shape)
        end = start + edge * draw(0, 10, *shape) + draw(-1, 2, *shape)
        return start, torch.where((i // (2 * edge) + draw(0, 5)) % 5 == 0, start, end)

    return as_ranges(*[pair() for _ in range(count)])


def outgrowing_ranges(i, length):
    """Long runs with holes, of keys and of queries."""
    seen = torch.where(i % length // (length // 8) == 5, 0, length)
    return as_ranges((0 * i + 3, seen // 2), (seen * 5 // 8 + i % 2, seen - 9))


def sized(heads, attn_dim, hidden_dim, *flags, tokens=15, width=24, **options):
    """A sample of the layer with these heads."""
    layer_heads = table.Heads(heads, attn_dim, hidden_dim)
    return table.Sample(LAYER, flags)((tokens,), width, layer_heads=layer_heads, **options)
