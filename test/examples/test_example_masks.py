"""The example's key ranges, against masks written out a pair at a time."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from sequence_parts import batch_of_parts, dense_mask
from torch._subclasses.fake_tensor import FakeTensorMode

import torchnorm_ops  # noqa: F401
from examples.masks import grouped_target_ranges, semi_local_ranges

# Each sequence's context, history and targets. Some lack a part, and three are empty.
PARTS = [(0, 0, 0), (2, 7, 5), (0, 0, 0), (0, 6, 0), (3, 0, 2), (0, 0, 4), (1, 1, 1), (0, 0, 0)]
PADDING = 3
batch, dense = partial(batch_of_parts, padding=PADDING), partial(dense_mask, padding=PADDING)


def semi_local(window, first_keys, i, j, context, targets_start):
    if i >= targets_start:
        return j < targets_start
    return j <= i and (i - j < window or j < first_keys)


def grouped(size, i, j, context, targets_start):
    if j >= targets_start:
        return j <= i and (i - targets_start) // size == (j - targets_start) // size
    return j <= i or i < context


def check(ranges, offsets, want, causal):
    """The ranges say so themselves, and so does attention with them."""
    assert (ranges.shape, ranges.dtype) == ((len(want), 2, 2), torch.int32)
    got, starts = torch.zeros_like(want), offsets.tolist()
    for row, pairs in enumerate(ranges.tolist()):
        first = max(start for start in starts if start <= row)
        for start, end in pairs:
            got[row, first + start : first + end] = True
    assert got.tolist() == want.tolist()
    q, k, v = torch.randn(3, len(want), 1, 8, device=ranges.device)
    out = torch.ops.normops.hstu_mha(16, 0.5, q, k, v, offsets, causal, key_ranges=ranges)
    weights = F.silu(0.5 * q[:, 0] @ k[:, 0].T) * want.to(q.device) / 16
    torch.testing.assert_close(out[:, 0], weights @ v[:, 0])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(("window", "first_keys"), [(3, 2), (1, 0), (0, 4), (0, 0), (100, 100)])
def test_the_semi_local_mask(window, first_keys, dtype, device):
    offsets, tokens, _, targets = batch(PARTS, device, dtype=dtype)
    ranges = semi_local_ranges(offsets, tokens, window, first_keys, targets)
    check(ranges, offsets, dense(partial(semi_local, window, first_keys), PARTS), causal=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("size", [1, 2, 3, 100])
def test_the_grouped_target_mask(size, dtype, device):
    offsets, tokens, contexts, targets = batch(PARTS, device, dtype=dtype)
    ranges = grouped_target_ranges(offsets, tokens, contexts, targets, size)
    check(ranges, offsets, dense(partial(grouped, size), PARTS), causal=False)


@pytest.mark.parametrize("parts", [[(0, 5, 0), (0, 2, 0)], [(0, 0, 0)], []], ids=str)
def test_without_context_or_targets(parts, device):
    offsets, tokens, _, _ = batch(parts, device)
    check(semi_local_ranges(offsets, tokens, 2, 1), offsets, dense(partial(semi_local, 2, 1), parts), True)
    check(grouped_target_ranges(offsets, tokens), offsets, dense(partial(grouped, 1), parts), True)


def test_the_semi_local_mask_counts_the_cached_tokens():
    ranges = semi_local_ranges(torch.tensor([0, 3]), 3, 4, 2, cache_lengths=torch.tensor([9]))
    assert ranges.tolist() == [[[0, 2], [6, 10]], [[0, 2], [7, 11]], [[0, 2], [8, 12]]]


@pytest.mark.parametrize("mask", ["semi-local", "grouped"])
@pytest.mark.parametrize("op", ["paged", "delta"])
def test_with_a_cache_the_new_rows_are_those_of_a_full_pass(op, mask, device):
    """Each sequence has six new tokens. The second has none cached, so its context is among them."""
    ops, tensor = torch.ops.normops, partial(torch.tensor, device=device)
    offsets, _, contexts, targets = batch([(2, 7, 5), (2, 3, 1), (0, 9, 0)], device)
    new_offsets, cached = tensor([0, 6, 12, 18]), offsets.diff() - 6
    new = (offsets[1:, None] + torch.arange(-6, 0, device=device)).flatten()
    if mask == "grouped":
        build = partial(grouped_target_ranges, num_contexts=contexts, num_targets=targets, group_size=2)
    else:
        build = partial(semi_local_ranges, window=3, first_keys=2, num_targets=targets)
    q, k, v = torch.randn(3, 29, 1, 8, device=device)
    want = ops.hstu_mha(16, 0.5, q, k, v, offsets, causal=False, key_ranges=build(offsets, 29))[new]

    options = dict(key_ranges=build(new_offsets, 18, cache_lengths=cached))
    options |= dict(contextual_seq_len=2 if mask == "grouped" else 0)
    if op == "delta":
        got = ops.delta_hstu_mha(16, 0.5, q[new], k, v, offsets, **options)
    else:
        pages = offsets[:-1, None] + torch.arange(8, device=device)  # of one token each
        cache = k[:, None], v[:, None], pages, cached
        got = ops.paged_hstu_mha(16, 0.5, q[new], k[new], v[new], new_offsets, *cache, **options)
    torch.testing.assert_close(got, want)


def both(offsets, tokens, contexts, targets):
    return (
        semi_local_ranges(offsets, tokens, 3, 2, targets),
        grouped_target_ranges(offsets, tokens, contexts, targets, 2),
    )


def test_too_many_targets_make_the_whole_sequence_targets(device):
    offsets, tokens, contexts, targets = batch([(0, 0, 5)], device)
    want = both(offsets, tokens, contexts, targets)
    torch.testing.assert_close(both(offsets, tokens, contexts, targets + 1), want)


def test_no_value_is_read_on_the_host():
    with FakeTensorMode():
        fake = both(*batch(PARTS, "cpu"))
    for ranges in (*fake, *both(*batch(PARTS, "meta"))):
        assert ranges.shape == (sum(map(sum, PARTS)) + PADDING, 2, 2)


@pytest.mark.release
@torch._dynamo.config.patch(error_on_recompile=True)
def test_they_compile_as_one_graph(device):
    compiled = torch.compile(both, fullgraph=True, dynamic=True)
    for parts in (PARTS, PARTS[1:5]):
        torch.testing.assert_close(compiled(*batch(parts, device)), both(*batch(parts, device)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(semi_local_ranges, window=-1, first_keys=0), "must be at least 0, got -1 and 0"),
        (partial(semi_local_ranges, window=1, first_keys=-2), "must be at least 0, got 1 and -2"),
        (partial(grouped_target_ranges, group_size=0), "group_size must be at least 1, got 0"),
        (partial(grouped_target_ranges, num_targets=torch.tensor([1])), r"num_targets .* \[2\], got \[1\]"),
        (
            partial(grouped_target_ranges, cache_lengths=torch.tensor([1])),
            r"cache_lengths .* \[2\], got \[1\]",
        ),
        (partial(grouped_target_ranges, num_contexts=torch.tensor(1)), r"num_contexts .* \[2\], got \[\]"),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build(torch.tensor([0, 2, 5]), 5)
