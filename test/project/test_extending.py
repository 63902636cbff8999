"""The extending page's worked examples, applied to a copy of the project."""

import re
import shutil

import pytest
from programs import ROOT, python

CHECK = """
import interpreter, table, saved_programs as saved, torch
from compare import assert_accurate
from torchnorm_ops.library import kernel_op

assert torch.ops.normops._norm.default._schema.arguments[-1].name == "shift"
interpreter.patch()
for kernel_op.INTERPRET in (False, True):
    for sample in table.samples(map(table.entry, ("layer_norm", "scaled_rms_norm"))):
        assert_accurate(sample, sample())
        # Through the dispatcher, which leaves out trailing defaults.
        with torch.utils.flop_counter.FlopCounterMode(display=False):
            assert_accurate(sample, sample())
    # The option goes from each public op to its kernels, and changes there from one call to the next.
    for entry in [entry for entry in table.OPS if entry.takes("key_ranges")]:
        sample = table.Sample(entry, ("gain", "position_bias"))
        for gain in (0.5, 3.0):
            assert_accurate(sample, sample() | dict(gain=gain))

kernel_op.INTERPRET = False
for op in table.KERNEL_OPS:
    op.prepared.clear()
for folder in saved.FOLDERS:
    saved.assert_they_load_give_their_values_and_train(folder)
print("passed")
"""


def apply_diff(diff, root):
    """Each hunk applies at its first match after the one before."""
    for path, hunks in re.findall(r"^\+\+\+ (\S+)\n(.*?)(?=^\+\+\+ |\Z)", diff, re.M | re.S):
        done, rest = "", (root / path).read_text(encoding="utf-8") if (root / path).exists() else ""
        for hunk in hunks.split("@@\n"):
            old, new = [
                "".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-"
            ]
            assert old in rest, f"{path} no longer has:\n{old}"
            done, rest = done + rest[: rest.index(old)] + new, rest[rest.index(old) + len(old) :]
        (root / path).write_text(done + rest, encoding="utf-8")


def extended_copy(root):
    for folder in ("torchnorm_ops", "test", "examples"):
        shutil.copytree(ROOT / folder, root / folder, ignore=shutil.ignore_patterns("__pycache__"))
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    apply_diff("".join(re.findall(r"^```diff\n(.*?)^```", page, re.M | re.S)), root)


@pytest.mark.release
def test_the_examples_work_and_saved_programs_still_train(tmp_path):
    extended_copy(tmp_path)
    prelude = f"import sys; sys.path.insert(0, {str(tmp_path / 'test/support')!r})"
    assert python("-c", prelude + CHECK, cwd=tmp_path, TRITON_INTERPRET="1") == "passed\n"
