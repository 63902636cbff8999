"""Letting a kernel launch while the one ahead of it still runs, which hides the launch's latency.

A kernel whose launcher has `starts_early` must wait before it touches memory.
"""

import triton
import triton.language as tl

from .device import Device


def can_overlap(device: Device) -> bool:
    """Inductor cannot analyze the instructions that an overlap needs."""
    return device.nvidia and device.hopper and not device.traced


@triton.jit
def let_next_kernel_start(OVERLAP: tl.constexpr):
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_last_kernel(OVERLAP: tl.constexpr):
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
