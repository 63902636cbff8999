"""Batches for the tests of the Hopper kernel."""

import pytest
import torch
from attention_inputs import batch, indices, random_ranges

from torchnorm_ops.kernels.attention.hopper import setting

is_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
needs_hopper = pytest.mark.skipif(not is_hopper, reason="needs a Hopper GPU")


def random_batch(draw, sizes, dtype, options, heads=3):
    """From one item to many for each SM. `options` has a letter for each part of the mask that is on.

    It may end with a number of key ranges.
    """

    def near_an_edge(tiles):
        return max(draw.choice([16, 64, 64, 192]) * draw.randint(0, tiles) + draw.randint(-2, 2), 0)

    def length():
        return draw.choice([near_an_edge(1), near_an_edge(5), draw.randint(0, 900)])

    lengths = [length() for _ in range(draw.choice([1, 3, 100]))]
    context = draw.randint(1, setting.FEW_CONTEXT_TOKENS) if "c" in options else 17 + near_an_edge(2)
    arguments = batch(
        lengths,
        "cuda",
        targets=[draw.choice([0, 3, near_an_edge(2)]) for _ in lengths] if "t" in options else None,
        padding=draw.choice([0, 3, 300]) if any(lengths) else 1,
        heads=heads,
        sizes=sizes,
        dtype=dtype,
        causal="n" not in options,
        contextual_seq_len=context * ("c" in options.lower()),
        max_attn_len=(1 + near_an_edge(2)) * ("w" in options),
        min_full_attn_seq_len=(1 + near_an_edge(2)) * ("f" in options),
    )
    if options[-1:].isdigit():
        arguments["key_ranges"] = random_ranges(
            indices(arguments), int(options[-1]), draw.randrange(999), edge=64
        )
    return arguments


def noise(result, _):
    generator = torch.Generator(result.device).manual_seed(0)
    return torch.empty_like(result).normal_(generator=generator)


def ordinary(lengths=(300, 0, 517, 130), size=128, dtype=torch.bfloat16, heads=3, **options):
    return batch(lengths, "cuda", heads=heads, sizes=(size, size), dtype=dtype, **options)
