"""Keeps `torch.compile` from serving code that it cached for another version of this package.

Its caches are keyed on the public ops' names, and know nothing of what those ops expand to.
"""

import functools
import hashlib
from pathlib import Path

import torch.compiler.config


@functools.cache
def _source_tag() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.parent.rglob("*.py*")):
        if "__pycache__" not in path.parts:
            digest.update(path.read_bytes())
    return f"+normops.{digest.hexdigest()[:16]}"


def tag_compile_cache() -> None:
    if _source_tag() not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += _source_tag()


tag_compile_cache()
