"""The attention kernel for Hopper GPUs, in Gluon: Triton's lower-level language, which Inductor cannot trace.

One program stays on each SM. Its producer warp takes items from a queue and has their tiles copied to shared
memory. Each of its consumers, a group of four warps, owns 64 rows of every item and runs at its own pace, so
one's silu hides behind another's products. The plan, the schedules, the mask and the silu are those of the
Triton kernels, and so are the results' bits.

Keep the consumer small. Every group has its own copy, and the instruction cache limits short sequences.
"""
