"""Each private op's arguments, their checks, and the allocation of its results.

These functions are the ops' fake kernels. Both backends shape their results through them, so a fake
cannot drift from what runs.

A `Forward` lists its differentiable inputs first, and its op returns its differentiable results
first. A `Backward` adds what was saved, the results' gradients, and which inputs need theirs.
The device and dtype of `lead` choose the backend.

Saved `torch.export` programs name the forward ops, so a `Forward` can only gain trailing fields
with defaults.
"""
