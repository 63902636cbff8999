"""Keeps `torch.compile` from serving code that it cached for another version of this package.

Its caches are keyed on the public ops' names, and know nothing of what those ops expand to.
"""

import torch.compiler.config

from ..backends import DISABLED
from ..source import source_hash


def tag_compile_cache() -> None:
    if (tag := f"+normops.{source_hash()}{sorted(DISABLED)}") not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += tag


tag_compile_cache()
