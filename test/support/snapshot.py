"""expecttest for text too long to keep inline. EXPECTTEST_ACCEPT=1 rewrites the files."""

import os
from pathlib import Path

from expecttest import assert_expected_inline


def assert_snapshot(name, actual):
    path = Path(__file__).parents[1] / "snapshots" / name
    if os.environ.get("EXPECTTEST_ACCEPT"):
        path.write_text(actual, encoding="utf-8")
    assert_expected_inline(actual, path.read_text(encoding="utf-8"))
