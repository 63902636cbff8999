"""The kernels compile for GPUs that this machine lacks, and fit their shared memory."""

import pytest
from programs import python


@pytest.mark.parametrize(
    ("target", "launches"), [("sm_80", 25), ("sm_86", 15), ("sm_90", 40), ("gfx942", 40)]
)
def test_the_kernels_compile(target, launches):
    assert int(python("test/offline.py", target)) >= launches
