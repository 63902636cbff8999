"""The suite's own layout. What two test modules share is in support/."""

import re
from collections import Counter

from programs import ROOT

MODULES = sorted((ROOT / "test").rglob("*.py"))


def test_no_module_imports_a_test_module():
    """The search is by text, since some imports are in programs that a test holds as strings."""
    tests = "|".join(path.stem for path in MODULES if path.stem.startswith("test_"))
    an_import = re.compile(rf"\b(?:from|import) (?:[\w.]+, )*(?:\w+\.)*(?:{tests})\b(?!\.py)")
    found = {path.name: an_import.findall(path.read_text(encoding="utf-8")) for path in MODULES}
    assert {name: imports for name, imports in found.items() if imports} == {}


def test_every_module_has_its_own_bare_name():
    """With an __init__.py, test/examples would hide the project's examples."""
    counts = Counter(path.stem for path in MODULES if path.stem != "conftest")
    assert [name for name, count in counts.items() if count > 1 or name == "__init__"] == []
