"""Triton functions and small kernels that belong to no one op."""
