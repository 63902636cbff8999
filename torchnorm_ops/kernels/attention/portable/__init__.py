"""The attention kernels in plain Triton, which run on any GPU, and their launches."""
