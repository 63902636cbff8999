"""Repeating a call without redoing its checks and choices, which take longer than a small kernel runs.

What a row op allocates and launches depends only on its scalars and on its tensors' layouts. So the
first call with a signature is recorded, and later ones make the same allocations and launches.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import internals
from ..meta.common import Results
from . import launcher
from .interpreter import INTERPRETED

_MOST_RECORDINGS = 256  # for each op; jagged batches bring a new signature at every step


class Recording(NamedTuple):
    """Its indices are into: None, the call's tensors, then the allocations."""

    allocations: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    launches: list[tuple[launcher.Relaunch, list[int]]]
    results: list[int]


def _record(tensors: list[Tensor | None], results: Results, log: launcher.Log) -> Recording | None:
    """None if the call copied an input, or if two tensors cannot be told apart by their addresses."""
    made = [*(result for result in results if result is not None), *log.scratch]
    places: dict[int | None, int | None] = {None: 0}
    for place, tensor in enumerate([*tensors, *made], 1):
        if tensor is not None:
            address = tensor.data_ptr()
            places[address] = None if address in places else place

    def find(wanted: Sequence[Tensor | None]) -> list[Any]:
        return [places.get(None if tensor is None else tensor.data_ptr()) for tensor in wanted]

    launches, returned = [(again, find(used)) for again, used in log.launches], find(results)
    if None in returned or any(None in found for _, found in launches):
        return None
    return Recording([(tuple(t.shape), t.stride(), t.dtype) for t in made], launches, returned)


class Replayer:
    """Stands in for `function`, which may only check its arguments, allocate and launch."""

    def __init__(self, function: Callable[..., Results], tensor_slots: Sequence[int]) -> None:
        self._function, self._tensor_slots = function, tensor_slots
        self.recordings: dict[tuple[Any, ...], Recording | None] = {}

    def __call__(self, *args: Any) -> Results:
        lead = args[0]
        if lead.is_cuda and (INTERPRETED or lead.get_device() != internals.current_cuda_device()):
            return self._function(*args)
        signature = [tuple(value) if type(value) is list else value for value in args]
        tensors: list[Any] = [None]
        pointers: list[Any] = [None]
        for slot in self._tensor_slots:
            tensors.append(tensor := args[slot])
            pointers.append(address := None if tensor is None else tensor.data_ptr())
            if address is not None:
                signature[slot] = (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % 16)
        key = tuple(signature)
        recording = self.recordings.get(key)
        if recording is None:
            return self._function(*args) if key in self.recordings else self._first(key, args, tensors[1:])

        empty = internals.empty_on_cpu if lead.is_cpu else internals.empty_on_current_gpu
        for allocation in recording.allocations:
            tensors.append(tensor := empty(*allocation))
            pointers.append(tensor.data_ptr())
        if INTERPRETED:
            pointers = tensors
        for again, places in recording.launches:
            again([pointers[place] for place in places])
        return tuple([tensors[place] for place in recording.results])

    def _first(self, key: tuple[Any, ...], args: tuple[Any, ...], tensors: list[Tensor | None]) -> Results:
        with launcher.logged() as log:
            results = self._function(*args)
        if len(self.recordings) >= _MOST_RECORDINGS:
            self.recordings.clear()
        self.recordings[key] = _record(tensors, results, log)
        return results
