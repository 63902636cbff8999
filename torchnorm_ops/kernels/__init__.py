"""The Triton kernels. A family's `prepare_forward` and `prepare_backward` return what launches them.

An absent operand is a None pointer, and the code that only it needs is not compiled.

Inductor copies a kernel's source, with the jit functions, constexpr functions and constants that it names,
into one file. That sets these rules:

- Import helpers by their own names, and give no two of one kernel the same name.
- Make a named tuple's type in a constexpr function.
- Pass flat arguments, and cast the floats, which arrive as float64.
- Load any index that a store's address depends on in the kernel itself. Inductor takes a helper's result to
  depend on all the pointers that it was given, and would count those as written.
"""
