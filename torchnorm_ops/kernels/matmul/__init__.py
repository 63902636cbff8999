"""Matmuls for Hopper whose epilogue is a small function, so that an elementwise step needs no pass.

`kernel.py` is the matmul for many rows, and `few_rows.py` the one for decoding. `choice.py` says when either
beats cuBLAS, and `epilogues.py` has those functions.
"""
