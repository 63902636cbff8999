"""Running the teams' kernel in the interpreter, whose programs run one by one, and so cannot wait.

Each launch is made twice. The first fills the mailboxes, and the second finds them all full. That tests the
kernel's indices and arithmetic, and leaves the exchange itself to a GPU.
"""

import contextlib
from unittest import mock

import triton
import triton.language as tl

from torchnorm_ops.kernels.rows import wide_backward
from torchnorm_ops.kernels.rows.tiling import rules
from torchnorm_ops.kernels.runtime.launcher import Launcher


@triton.jit
def post(mailbox_ptr, first, second):
    sums_ptr = mailbox_ptr.to(tl.pointer_type(tl.float32))
    tl.store(sums_ptr, tl.sum(first))
    tl.store(sums_ptr + 1, tl.sum(second))


@triton.jit
def collect(mailboxes_ptr, COUNT: tl.constexpr):
    box = tl.arange(0, triton.next_power_of_2(COUNT))
    sums_ptr = mailboxes_ptr.to(tl.pointer_type(tl.float32)) + 2 * box
    first, second = tl.load(sums_ptr, box < COUNT, other=0.0), tl.load(sums_ptr + 1, box < COUNT, other=0.0)
    return tl.sum(first), tl.sum(second)


@contextlib.contextmanager
def interpreted_teams():
    launch = Launcher.launch_through_triton

    def on_a_small_hopper(rule):
        return lambda width, work, itemsize, device: rule(
            width, work, itemsize, device._replace(nvidia=True, sms=8)
        )

    def launch_teams_twice(launcher, *args, **kwargs):
        for _ in range(2 if launcher.kernel is wide_backward.wide_norm_backward else 1):
            launch(launcher, *args, **kwargs)

    with (
        mock.patch.multiple(wide_backward, post=post, collect=collect),
        mock.patch.object(rules, "wide_forward", on_a_small_hopper(rules.wide_forward)),
        mock.patch.object(rules, "wide_backward", on_a_small_hopper(rules.wide_backward)),
        mock.patch.object(Launcher, "launch_through_triton", launch_teams_twice),
    ):
        yield
