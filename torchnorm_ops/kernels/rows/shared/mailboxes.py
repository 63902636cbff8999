"""Programs that run at the same time, and share a wide row, exchange their chunks' sums through the L2 cache.

A mailbox is 64 bits, which hold two sums and are written and read whole. So it needs no flag and no fence.
An empty one has every bit set. No sums do, since a GPU's arithmetic gives one NaN only, which has no sign.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....meta.common import Empty

# One cache line. Teams that poll the same line slow each other down.
MAILBOXES_A_ROW = tl.constexpr(16)


def empty_mailboxes(empty: Empty, rows: int) -> Tensor:
    return empty((rows, MAILBOXES_A_ROW.value), torch.int64).fill_(-1)


@triton.jit
def post(mailbox_ptr, first, second):
    """Every thread has both sums, and the first one stores them."""
    low = first.to(tl.uint32, bitcast=True).to(tl.int64)
    high = second.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; @p st.relaxed.gpu.global.b64 [$1], $2; }",
        constraints="=&r,l,l",
        args=[mailbox_ptr, high << 32 | low],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def collect(mailboxes_ptr, COUNT: tl.constexpr):
    """Waits for that many mailboxes, and adds them up. A loop in Triton would end its pipelining."""
    tl.static_assert(COUNT <= MAILBOXES_A_ROW)
    box = tl.arange(0, triton.next_power_of_2(COUNT))
    first, second = tl.inline_asm_elementwise(
        """{
        .reg .pred p; .reg .b64 both;
        again: ld.relaxed.gpu.global.b64 both, [$2]; setp.eq.s64 p, both, -1; @p bra again;
        mov.b64 {$0, $1}, both;
        }""",
        constraints="=r,=r,l",
        args=[mailboxes_ptr + tl.minimum(box, COUNT - 1)],
        dtype=(tl.float32, tl.float32),
        is_pure=False,
        pack=1,
    )
    return tl.sum(tl.where(box < COUNT, first, 0.0)), tl.sum(tl.where(box < COUNT, second, 0.0))
