"""A hash of this package's source, for the keys of caches that cannot see all of it."""

import functools
import hashlib
from collections.abc import Iterator
from importlib import resources
from typing import Any


def _contents(folder: Any) -> Iterator[bytes]:
    """Through `importlib.resources`, since the package may lie in a zip file."""
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir() and entry.name != "__pycache__":
            yield from _contents(entry)
        elif entry.name.endswith((".py", ".pyc")):
            yield entry.read_bytes()


@functools.cache
def source_hash() -> str:
    return hashlib.sha256(b"".join(_contents(resources.files(__package__)))).hexdigest()[:16]
