"""The dropout mask, in PyTorch and through the C++ library. docs/dropout.md defines it."""

import ctypes
import functools
from pathlib import Path

import torch
from torch import Tensor

from .. import backends, internals
from ..meta.common import dropout_constants

_WORD = 0xFFFFFFFF


def philox(counter: tuple[Tensor, ...], key: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
    """Philox4x32-10 on 32-bit words held in int64 tensors, whose products wrap around."""
    c0, c1, c2, c3 = counter
    k0, k1 = key
    for _ in range(10):
        left, right = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c2 = ((right >> 32) ^ c1 ^ k0) & _WORD, ((left >> 32) ^ c3 ^ k1) & _WORD
        c1, c3 = right & _WORD, left & _WORD
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1, c2, c3


def torch_mask(seed: Tensor, row_ids: Tensor, width: int, stream: int, threshold: int) -> Tensor:
    octet = torch.arange((width + 7) // 8, device=seed.device)
    row = row_ids[:, None]
    words = philox((octet, row & _WORD, row >> 32, torch.full_like(row, stream)), (seed, seed >> 32))
    halves = [half >= threshold for word in words for half in (word & 0xFFFF, word >> 16)]
    return torch.stack(halves, -1).flatten(1)[:, :width]


@functools.cache
def native_library() -> ctypes.CDLL | None:
    """The compiled mask, or None if the package was installed without it."""
    library = _load_native_library()
    why_not = "it was not built for this machine" if library is None else None
    return library if backends.serves("cpp_dropout", "dropout on the CPU", why_not) else None


def _load_native_library() -> ctypes.CDLL | None:
    for path in Path(__file__).parent.parent.glob("libdropout_mask.*"):
        try:
            library = ctypes.CDLL(str(path))
        except OSError:  # built for another machine
            continue
        pointer, integer = ctypes.c_void_p, ctypes.c_int64
        library.dropout_mask.argtypes = [pointer, pointer, ctypes.c_float, pointer, *[integer] * 5, pointer]
        library.dropout_mask.restype = None
        return library
    return None


@functools.cache
def torch_parallel_for() -> int | None:
    """The address of libtorch's C entry to its thread pool, so that both use the same threads."""
    for path in (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*"):
        try:
            return ctypes.cast(ctypes.CDLL(str(path)).torch_parallel_for, ctypes.c_void_p).value
        except (OSError, AttributeError):
            continue
    return None


def native_mask(
    seed: Tensor,
    row_ids: Tensor,
    width: int,
    stream: int,
    threshold: int,
    values: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """The mask or, given contiguous float32 `values`, those after dropout."""
    library = native_library()
    assert library is not None
    row_ids = row_ids.contiguous()
    out = row_ids.new_empty((len(row_ids), width), dtype=torch.bool if values is None else torch.float32)
    library.dropout_mask(
        out.data_ptr(),
        None if values is None else values.data_ptr(),
        scale,
        row_ids.data_ptr(),
        len(row_ids),
        width,
        int(seed),
        stream,
        threshold,
        torch_parallel_for(),
    )
    return out


class Dropout:
    """One stream of the mask, for tensors shaped like `like`. Applying it is its own gradient."""

    def __init__(self, like: Tensor, seed: Tensor | None, row_ids: Tensor | None, p: float, stream: int):
        threshold, self._scale = dropout_constants(p)
        self._like, self._mask = like, None
        if seed is None:
            return
        width = like.shape[-1]
        if row_ids is None:
            row_ids = torch.arange(like.numel() // width, device=like.device)
        self._mask = (seed, row_ids, width, stream, threshold)
        self._native = like.is_cpu and internals.is_plain_eager((seed, row_ids)) and native_library()

    def keep(self) -> Tensor:
        if self._mask is None:
            return torch.ones_like(self._like, dtype=torch.bool)
        return (native_mask if self._native else torch_mask)(*self._mask).reshape(self._like.shape)

    def __call__(self, z: Tensor) -> Tensor:
        if self._mask is None:
            return z
        if self._native and z.dtype == torch.float32 and internals.only_values_matter(z):
            return native_mask(*self._mask, z.contiguous(), self._scale).view(self._like.shape)
        return torch.where(self.keep(), z * self._scale, 0)
