"""Reading several named fields in one call, which a Python loop would make a cost of every op."""

from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

Getter = Callable[[Any], tuple[Any, ...]]


def _always_a_tuple(getter: Callable[..., Any], keys: Sequence[Any]) -> Getter:
    if len(keys) > 1:
        return getter(*keys)
    if not keys:
        return lambda source: ()
    lone = getter(*keys)
    return lambda source: (lone(source),)


def attributes(names: Sequence[str]) -> Getter:
    """`attrgetter`, for any number of names."""
    return _always_a_tuple(attrgetter, names)


def items(keys: Sequence[Any]) -> Getter:
    """`itemgetter`, for any number of keys."""
    return _always_a_tuple(itemgetter, keys)


def positions(indices: Sequence[int]) -> Getter:
    """`items` for a tuple, of which a slice gives one value or none without a Python call."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))
