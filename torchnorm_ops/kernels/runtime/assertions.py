"""Device-side assertions, which refuse a bad index as PyTorch's indexing does: without a synchronization.

A kernel that has them takes `armed` from a launcher with `asserts`. It must still stay inside its tensors,
since other programs run on until the GPU stops.
"""

import triton
import triton.language as tl

from . import triton_internals

INTERPRETED = tl.constexpr(triton_internals.INTERPRETED)


@triton.jit
def assert_all(holds, armed, MESSAGE: tl.constexpr):
    if armed is not None:
        holds |= armed == 0
    if INTERPRETED:  # which skips `device_assert`
        assert tl.min(holds + tl.zeros((1,), tl.int32)) == 1, MESSAGE
    else:
        tl.device_assert(holds, MESSAGE)
