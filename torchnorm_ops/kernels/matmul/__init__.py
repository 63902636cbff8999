"""A matmul for Hopper whose epilogue is a small function, so that an elementwise step needs no pass.

`choice.py` says when it beats cuBLAS, `kernel.py` is the matmul, and `epilogues.py` has those functions.
"""
