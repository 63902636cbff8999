"""What the Hopper attention and matmul kernels share. Importing any of it imports Gluon."""
