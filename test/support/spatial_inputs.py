"""Images of any shape for the spatial norms, in both memory formats."""

import pytest
import table
import torch

GROUP, CHANNEL = table.samples(map(table.entry, ("group_norm", "channel_norm")), ("rich",))
both_norms = pytest.mark.parametrize("sample", [GROUP, CHANNEL], ids=lambda sample: sample.name)
both_formats = pytest.mark.parametrize("last", [False, True], ids=["contiguous", "channels-last"])


def in_format(x, last):
    return table.channels_last(x) if last else x.contiguous()


def image(sample, shape, last, groups=1, dtype=torch.float32, device="cpu"):
    """The sample's arguments, for an x of that shape."""
    arguments = sample(shape[:1], shape[1], dtype=dtype, device=device)
    x = table.Data(dtype=dtype, device=device).randn(*shape, mean=0.5)
    return (
        arguments
        | dict(x=in_format(x, last))
        | (dict(num_groups=groups) if sample.takes("num_groups") else {})
    )
