"""What the norms of images and videos share: an input of `[N, C, ...]`."""

from torch import Tensor

from .checks import MAX_WIDTH, check_dense, check_dtype, require


def check_channels(x: Tensor, dim: int = 1) -> int:
    """Check such an op's first input, and return its number of channels."""
    check_dtype("x", x.dtype)
    check_dense("x", x)
    if x.dim() < 2:
        raise RuntimeError(f"x must have shape [N, C, ...], got {list(x.shape)}")
    channels = x.shape[dim]
    require(
        (channels >= 1) & (channels <= MAX_WIDTH),
        lambda: f"x must have from 1 to {MAX_WIDTH} channels, got {channels}",
    )
    return channels


def check_channel_count(x: Tensor, dim: int, channels: int) -> None:
    """A private op takes the number as an argument too, since a call's key has no middle size."""
    if (is_right := x.shape[dim] == channels) is not True:  # asked here to save a call
        require(is_right, lambda: f"x must have {channels} channels, got {x.shape[dim]}")
