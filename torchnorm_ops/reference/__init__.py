"""The formulas in plain PyTorch, for the CPU, float64, other devices and function transforms.

All of it is differentiable, backward functions too, which is why they ignore the saved statistics.
Results come in the arithmetic's dtype and any shape of the right size; `library` conforms them to `meta`.
"""
