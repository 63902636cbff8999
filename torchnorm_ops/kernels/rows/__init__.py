"""The row kernels: a file for each family, and what they share.

A *row* is a run of WIDTH columns that is normalized together. A program works on a float32 tile of ROWS rows
by BLOCK columns, which is zero wherever it overhangs. `wide` explains rows that are wider than BLOCK.
"""
