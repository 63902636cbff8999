"""The Triton kernels, and functions that launch them to fill results allocated by `meta`.

Inductor copies a kernel's source, which sets three rules. Import device functions by their own
name. Cast float arguments, since it passes them as float64. Load any index that a store's address
depends on in the kernel itself, because it takes a helper that is given a pointer to write through it.

An absent operand is a None pointer, and the code that only it needs is not compiled.
"""
