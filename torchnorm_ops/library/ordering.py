"""Keeping a compiled graph's write to a cache after the ops that read the cache before it.

In a functional graph nothing orders the two. Inductor moves a reader down to where its result is used, and
then has to copy the whole cache for it. So a write takes the earlier readers' results as an argument.
"""

import torch
from torch import Tensor

from .. import internals


def _readers_of(cache: Tensor) -> list[Tensor]:
    """All views of a tensor share the list, which lasts as long as the trace."""
    base = internals.base_of(cache)
    return vars(cache if base is None else base).setdefault("normops_readers", [])


def note_reader(result: Tensor, *caches: Tensor | None) -> None:
    for cache in caches:
        if cache is not None and internals.is_functionalized(cache):
            _readers_of(cache).append(result)


def after_readers(cache: Tensor) -> Tensor | None:
    """A tensor that depends on all that has read the cache since it was last written."""
    if not internals.is_functionalized(cache) or not (readers := _readers_of(cache)):
        return None
    columns = [result.detach()[:, 0, 0] for result in {id(result): result for result in readers}.values()]
    readers.clear()
    return torch.cat(columns) if len(columns) > 1 else columns[0]
