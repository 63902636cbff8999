"""Reading several named fields at once, where a Python loop would add to the cost of every call."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

Getter = Callable[[Any], tuple[Any, ...]]


def attributes(names: Sequence[str]) -> Getter:
    """`attrgetter`, which would return a lone value bare."""
    if len(names) != 1:
        return attrgetter(*names) if names else lambda source: ()
    only = attrgetter(*names)
    return lambda source: (only(source),)


def by_name(arguments: Any) -> dict[str, Any]:
    """A dataclass's fields. `dataclasses.asdict` would copy them."""
    return {name: getattr(arguments, name) for name in arguments.__dataclass_fields__}
