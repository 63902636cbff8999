"""Repeating a call without redoing its checks and choices, which take longer than a small kernel runs.

What a row op allocates and launches depends only on its scalars and on its tensors' layouts. So the
first call with a signature is recorded, and later ones make the same allocations and launches.
"""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import starmap
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from .. import internals
from ..meta.common import Results
from . import launcher
from .interpreter import INTERPRETED

_MOST_SIGNATURES = 256  # for each op; jagged batches bring a new one at every step


class Recording(NamedTuple):
    empty: Callable[..., Tensor]
    allocations: list[tuple[Any, ...]]
    launches: list[tuple[launcher.Relaunch, itemgetter]]  # picks from: None, the inputs, the allocations
    results: itemgetter  # picks from: None, the allocations

    def replay(self, inputs: list[Any], *_: Any) -> Results:
        made = list(starmap(self.empty, self.allocations))
        pointers = [None, *inputs, *(made if INTERPRETED else map(Tensor.data_ptr, made))]
        for again, pick in self.launches:
            again(pick(pointers))
        return self.results([None, *made])


def _recording(inputs: list[Tensor], results: Results, log: launcher.Log) -> Recording | None:
    """None if the call copied an input, or if two tensors cannot be told apart by their addresses."""
    made = [*(result for result in results if result is not None), *log.scratch]

    def picker(wanted: Sequence[Tensor | None], among: list[Tensor]) -> itemgetter:
        addresses = [None, *map(Tensor.data_ptr, among)]
        places = {address: i for i, address in enumerate(addresses) if addresses.count(address) == 1}
        return itemgetter(*[places[None if tensor is None else tensor.data_ptr()] for tensor in wanted])

    try:
        return Recording(
            internals.empty_on_cpu if inputs[0].is_cpu else internals.empty_on_current_gpu,
            [(tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in made],
            [(again, picker(used, inputs + made)) for again, used in log.launches],
            picker(results, made),
        )
    except KeyError:
        return None


class Replayer:
    """For a `function` that only checks its arguments, allocates and launches. Its scalars must hash."""

    def __init__(
        self, function: Callable[..., Results], tensor_slots: list[int], scalar_slots: list[int]
    ) -> None:
        self._function = function
        self._tensors, self._scalars = itemgetter(*tensor_slots), itemgetter(*scalar_slots)
        # By what is quick to look up. The rest of a signature is tested for each candidate.
        self.recordings: dict[tuple[Any, ...], list[tuple[Callable[..., bool], Recording | None]]] = {}

    def _key_and_inputs(self, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Tensor]]:
        tensors, lead = self._tensors(args), args[0]
        device = lead.is_cuda and internals.current_cuda_device()
        key = (self._scalars(args), lead.shape, device, *map(type, tensors))
        return key, [tensor for tensor in tensors if tensor is not None]

    def find(self, args: tuple[Any, ...]) -> Callable[..., Results] | None:
        """What to call with `args`, if `record` has seen their like."""
        key, inputs = self._key_and_inputs(args)
        for matches, recording in self.recordings.get(key, ()):
            if matches(*inputs):
                addresses = list(map(Tensor.data_ptr, inputs))
                if recording is None or not _aligned(addresses):
                    return self._function
                return functools.partial(recording.replay, inputs if INTERPRETED else addresses)
        return None

    def record(self, *args: Any) -> Results:
        with launcher.logged() as log:
            results = self._function(*args)
        (key, inputs), lead = self._key_and_inputs(args), args[0]
        at_home = lead.is_cpu or (not INTERPRETED and lead.get_device() == internals.current_cuda_device())
        matches = internals.layout_test(inputs)
        if at_home and _aligned(list(map(Tensor.data_ptr, inputs))) and matches(*inputs):
            if len(self.recordings) >= _MOST_SIGNATURES:
                self.recordings.clear()
            candidates = self.recordings.setdefault(key, [])
            candidates[:] = (matches, _recording(inputs, results, log)), *candidates[:7]
        return results


def _aligned(addresses: list[int]) -> bool:
    """Triton compiles another kernel for each pointer that is not."""
    return math.gcd(16, *addresses) == 16
