"""The same values with other strides."""

import torch


def every_other(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def from_a_wider_tensor(tensor):
    return torch.nn.functional.pad(tensor, (3, 2), value=7)[..., 3:-2]


def misaligned(tensor):
    return torch.nn.functional.pad(tensor.flatten(), (1, 0))[1:].view(tensor.shape)


def packed(heads):
    """Among other heads."""
    return torch.nn.functional.pad(heads, (0, 0, 1, 2), value=torch.nan)[..., 1:-2, :]


def far_apart(tensor, buffer, offset):
    """The same three rows, 2^30 elements apart."""
    view = buffer.as_strided(tensor.shape, (2**30, *tensor.stride()[1:]), offset)
    view.data.copy_(tensor)  # other views of the buffer are saved for backward
    return view
