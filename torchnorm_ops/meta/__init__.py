"""Each private op's arguments and results, their checks, and the allocation of the results.

A family has:

- `Forward` and `Results`, which are the forward op's schema;
- `Backward` and `Gradients`, which are the backward op's. `Backward` adds what was saved, a field `d<name>`
  for each result that has a gradient, and `needs`. `Gradients` is named after the inputs that get one;
- `check`, for what a call's key decides: dtypes, devices, ranks, widths and options. An eager call
  with a known key skips it;
- `allocate`, which checks all other sizes and makes the results. It runs on every call.

`check` and `allocate` together are the fake kernel. Both backends shape their results through `allocate`,
so a fake cannot drift from what runs.

Saved `torch.export` programs name the forward ops and leave out defaults. So a `Forward` can only gain
fields that `added_in` marks, and a default never changes.
"""
