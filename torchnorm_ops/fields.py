"""Reading several named fields at once, where a Python loop would add to the cost of every call."""

from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

Getter = Callable[[Any], tuple[Any, ...]]


def attributes(names: Sequence[str]) -> Getter:
    """`attrgetter`, which would return a lone value bare."""
    if len(names) > 1:
        return attrgetter(*names)
    return lambda source: tuple([getattr(source, name) for name in names])


def of_named_tuple(kind: Any, names: Sequence[str]) -> Getter:
    """The same for that class of named tuples, of which a slice gives a lone value faster."""
    if len(names) != 1:
        return attributes(names)
    index = kind._fields.index(*names)
    return itemgetter(slice(index, index + 1))


def by_name(arguments: Any) -> dict[str, Any]:
    """A dataclass's fields. `dataclasses.asdict` would copy them."""
    return {name: getattr(arguments, name) for name in arguments.__dataclass_fields__}
