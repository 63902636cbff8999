"""The migration page's recipes, against each library's rule written out a pair or a row at a time."""

import math
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from programs import ROOT
from sequence_parts import batch_of_parts, dense_mask

import torchnorm_ops  # noqa: F401
from examples.masks import grouped_target_ranges, semi_local_ranges

ops = torch.ops.normops

# Each sequence's context, history and targets.
PARTS = [(2, 7, 5), (0, 0, 0), (0, 6, 0), (3, 0, 2), (0, 0, 4), (1, 1, 1), (0, 5, 3), (4, 2, 7)]


@pytest.fixture(scope="module")
def page():
    """What the page's Python blocks define."""
    text, names = (ROOT / "docs/migration.md").read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)), names)
    return names


@pytest.mark.parametrize("width", [3, 128, 1000])
def test_the_l2_norm(width, backend):
    """Also on a row of zeros, and on one that is tiny but far above eps."""
    sizes = torch.tensor([[1], [1e3], [1e-7], [0]], device=backend.device)
    x, dy = torch.randn(2, 4, width, device=backend.device) * sizes
    weight = torch.full((width,), width**-0.5, device=backend.device)
    found = ops.rms_norm(x.requires_grad_(), weight, 1e-12**2 / width), F.normalize(x, dim=-1, eps=1e-12)
    torch.testing.assert_close(*found)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, dy) for y in found))


def check(sees, device, parts=PARTS, **mask):
    """`hstu_mha` with these mask arguments attends to the pairs that `sees` allows, and to no others."""
    offsets, tokens, _, _ = batch_of_parts(parts, device)
    q, k, v = torch.randn(3, tokens, 1, 8, device=device)
    weights = F.silu(0.5 * q[:, 0] @ k[:, 0].T) * dense_mask(sees, parts).to(device) / 16
    out = ops.hstu_mha(16, 0.5, q, k, v, offsets, **mask)
    torch.testing.assert_close(out[:, 0], weights @ v[:, 0])


def nvidia(i, j, context, history_end, group_size=1, window=0, causal=True):
    """recsys-examples' PyTorch backend. Causal and without a window, it is their CUTLASS kernel's too."""
    if i < context and j < history_end:
        return True
    if min(i, j) >= history_end and (i - history_end) // group_size != (j - history_end) // group_size:
        return False
    distance = max(i, context - 1) - max(j, context - 1)
    return (distance >= 0 or not causal) and (window == 0 or abs(distance) <= window)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [0, 1, 3, 100])
@pytest.mark.parametrize("group_size", [1, 3])
def test_nvidias_pytorch_backend(group_size, window, causal, page, device):
    options = dict(group_size=group_size, window=window, causal=causal)
    ranges = page["nvidia_ranges"](*batch_of_parts(PARTS, device), **options)
    check(partial(nvidia, **options), device, causal=False, key_ranges=ranges)


@pytest.mark.parametrize("context", [0, 1, 3])
def test_nvidias_single_targets_after_equal_contexts(context, device):
    parts = [(context, history, targets) for _, history, targets in PARTS]
    check(nvidia, device, parts, num_targets=batch_of_parts(parts, device)[3], contextual_seq_len=context)


def test_nvidias_groups_without_the_contextual_mask(device):
    def sees(i, j, context, history_end):
        return nvidia(i, j, 0, history_end, group_size=2)

    offsets, tokens, _, targets = batch_of_parts(PARTS, device)
    check(sees, device, causal=False, key_ranges=grouped_target_ranges(offsets, tokens, None, targets, 2))


def test_nvidias_causal_window(device):
    check(lambda i, j, *_: i - 3 <= j <= i, device, max_attn_len=3)


@pytest.mark.parametrize("runs", [1, 2, 3, 4])
def test_an_interval_tensor_is_the_whole_mask(runs, page, device):
    """Its runs reach later keys and past the sequence, and some end before they start."""
    bounds = torch.randint(0, 15, (2 * runs - 1, 20), dtype=torch.int32)

    def sees(i, j, *_):
        first_end, *others = bounds[:, i].tolist()
        return j < first_end or any(a <= j < b for a, b in zip(others[::2], others[1::2], strict=True))

    spare_rows = torch.zeros(2 * runs - 1, 256, dtype=torch.int32)  # as in NVIDIA's
    func = torch.cat([*(bounds[:, : sum(part)] for part in PARTS), spare_rows], 1).expand(2, -1, -1)
    ranges = page["interval_ranges"](func.to(device), batch_of_parts(PARTS, device)[1])
    check(sees, device, causal=False, key_ranges=ranges)


@pytest.mark.parametrize(("sla_k1", "sla_k2", "contextual_seq_len"), [(3, 1, 2), (2, 4, 1), (0, 2, 0)])
def test_torcheasyrecs_semi_local_mask(sla_k1, sla_k2, contextual_seq_len, device):
    def sees(i, j, _, history_end):
        if i >= history_end:
            return j < history_end
        return j <= i and (j > i - sla_k1 or j < sla_k2 or j < contextual_seq_len)

    offsets, tokens, _, targets = batch_of_parts(PARTS, device)
    ranges = semi_local_ranges(offsets, tokens, sla_k1, max(sla_k2, contextual_seq_len), targets)
    check(sees, device, causal=False, key_ranges=ranges)


def page_lists(histories, page_size, device):
    """NVIDIA's, over shuffled pages. An empty history has no page, and yet a full last one."""
    counts = [math.ceil(history / page_size) for history in histories]
    last = [history % page_size or page_size for history in histories]
    lists = torch.randperm(sum(counts)), F.pad(torch.tensor(counts).cumsum(0), (1, 0)), torch.tensor(last)
    return [tensor.to(device, torch.int32) for tensor in lists]


def test_nvidias_page_lists(page, device):
    """The first tokens of each history are cached. The request brings the rest, and the targets."""
    first, histories, targets = [5, 0, 8, 0, 3], [9, 0, 8, 4, 4], [2, 1, 3, 0, 0]
    tensor = partial(torch.tensor, device=device)
    lengths = [history + count for history, count in zip(histories, targets, strict=True)]
    offsets, qkv = page["offsets_of"](tensor(lengths)), torch.randn(3, sum(lengths), 2, 8, device=device)
    want = ops.hstu_mha(16, 0.5, *qkv, offsets, num_targets=tensor(targets))
    page_ids, page_offsets, last_page_lens = page_lists(histories, 4, device)
    kv_cache = torch.full((len(page_ids), 2, 4, 2, 8), torch.nan, device=device)
    is_new = torch.cat([torch.arange(n) >= start for n, start in zip(lengths, first, strict=True)])
    for own, start, count in zip(page_ids.split(page_offsets.diff().tolist()), offsets, first, strict=False):
        for token in range(count):
            kv_cache[own[token // 4], :, token % 4] = qkv[1:, start + token]

    (q, k, v), new_offsets = qkv[:, is_new], page["offsets_of"](tensor(lengths) - tensor(first))
    new_history = new_offsets.diff() - tensor(targets)
    pages = page["page_table_and_lengths"](page_ids, page_offsets, last_page_lens, new_history, 4, 5)
    assert pages[1].tolist() == first
    got = ops.paged_hstu_mha(
        16, 0.5, q, k, v, new_offsets, *kv_cache.unbind(1), *pages, num_targets=tensor(targets)
    )
    torch.testing.assert_close(got, want[is_new])

    ops.append_to_cache(kv_cache[:, 0], k, new_offsets, *pages, tensor(targets))
    for own, start, count in zip(
        page_ids.split(page_offsets.diff().tolist()), offsets, histories, strict=False
    ):
        assert torch.equal(kv_cache[own, 0].flatten(0, 1)[:count], qkv[1, start : start + count])


@pytest.mark.parametrize("histories", [[9, 0, 4], [0, 0, 0]])
def test_converting_page_lists_reads_no_value_on_the_host(histories, page):
    lists = page_lists(histories, 4, "meta")
    page_table, cache_lengths = page["page_table_and_lengths"](*lists, lists[2], 4, 5)
    assert (page_table.shape, cache_lengths.shape) == ((3, 5), (3,))


def jagged_parts(parts, device):
    """Each sequence's three parts, and then the values and the offsets of each part."""
    sequences = [[torch.randn(count, 3, device=device) for count in counts] for counts in parts]
    offsets = F.pad(torch.tensor(parts, device=device).T.cumsum(1), (1, 0))
    return sequences, [torch.cat(part) for part in zip(*sequences, strict=True)], list(offsets)


def rows_of(sequences, *parts):
    return torch.cat([sequence[part] for sequence in sequences for part in parts])


def test_nvidias_concat_of_a_list(page, device):
    sequences, values, offsets = jagged_parts(PARTS, device)
    joined, lengths = page["concat_all"](values, offsets)
    assert torch.equal(joined, rows_of(sequences, 0, 1, 2))
    assert lengths.tolist() == list(map(sum, PARTS))


def test_a_slice_is_a_splits_right_result(device):
    sequences, (_, _, right), (_, offsets_left, offsets_right) = jagged_parts(PARTS, device)
    offsets, starts = offsets_left + offsets_right, offsets_left.diff()
    got = ops.slice_2D_jagged(rows_of(sequences, 1, 2), offsets, starts, offsets_right, len(right))
    assert torch.equal(got, right)


@pytest.mark.parametrize("context", [0, 2])
def test_metas_l2_split_and_concat(context, page, device):
    sequences, _, offsets = jagged_parts([(context, *part[1:]) for part in PARTS], device)
    x, prefix, l2 = rows_of(sequences, 0, 1, 2), rows_of(sequences, 1), rows_of(sequences, 0, 2)
    prefix_offsets, l2_offsets = offsets[1], offsets[0] + offsets[2]
    halves = page["split_l2"](x, prefix_offsets, l2_offsets, context, len(prefix))
    torch.testing.assert_close(halves, (prefix, l2), rtol=0, atol=0)
    assert torch.equal(page["concat_l2"](prefix, prefix_offsets, l2, l2_offsets, context), x)


def test_fbgemms_slice(page, device):
    values, lengths, start = [torch.tensor(t, device=device) for t in (range(11), [6, 0, 3, 2], [1, 0, 2, 2])]
    sliced, kept = page["jagged_slice"](values, lengths, start, 3)
    assert (sliced.tolist(), kept.tolist()) == ([1, 2, 3, 8] + [0] * 8, [3, 0, 1, 0])


def tokens_of(parts):
    """Each row's sequence, its index in that sequence, and where that sequence's history ends."""
    return [(b, i, part[0] + part[1]) for b, part in enumerate(parts) for i in range(sum(part))]


@pytest.mark.parametrize("start_positions", [None, [0, 3, 1, 0, 2, 30, 4, 1]])
def test_the_peers_encoder_without_time(start_positions, device):
    offsets, tokens, _, targets = batch_of_parts(PARTS, device)
    x, weight = torch.randn(tokens, 4, device=device), torch.randn(8, 4, device=device)
    starts = start_positions or [0] * len(PARTS)
    positions = [min(i + starts[b], history_end + starts[b], 7) for b, i, history_end in tokens_of(PARTS)]
    cached = start_positions and torch.tensor(start_positions, device=device)
    got = ops.add_position_embeddings(
        x, offsets, weight, alpha=2.0, num_targets=targets, cache_lengths=cached
    )
    torch.testing.assert_close(got, 2 * x + weight[positions])


@pytest.mark.parametrize(
    ("bucket_fn", "increment", "buckets", "context", "request_time"),
    [
        ("sqrt", 60, 50, 0, None),
        ("sqrt", 0.7, 2048, 2, 10**6),
        ("log", 60, 2048, 2, None),
        ("log", 1, 5, 0, 900),
    ],
)
def test_the_peers_encoder_with_time(bucket_fn, increment, buckets, context, request_time, page, device):
    parts = [(context, history, targets) for _, history, targets in PARTS]
    offsets, tokens, _, targets = batch_of_parts(parts, device)
    x, weight, time_weight = [torch.randn(rows, 4, device=device) for rows in (tokens, 8, buckets + 1)]
    times, ends = (10 ** (6 * torch.rand(tokens))).long().tolist(), offsets[1:].tolist()
    positions, time_buckets = [], []
    for time, (b, i, history_end) in zip(times, tokens_of(parts), strict=True):
        positions.append(i if i < context else min(history_end - min(i, history_end) + context, 7))
        age = max((request_time or times[ends[b] - 1]) - time, 1e-6) / increment
        time_buckets.append(min(max(int(getattr(math, bucket_fn)(age)), 0), buckets))
    got = ops.add_position_embeddings(
        x,
        offsets,
        weight,
        alpha=2.0,
        from_end=True,
        num_targets=targets,
        contextual_seq_len=context,
        time_weight=time_weight,
        time_boundaries=page["time_boundaries"](buckets, bucket_fn, increment).to(device),
        timestamps=torch.tensor(times, device=device),
        query_times=request_time and torch.full((len(parts),), request_time, device=device),
    )
    torch.testing.assert_close(got, 2 * x + weight[positions] + time_weight[time_buckets])


@pytest.mark.parametrize("in_batch", [False, True])
def test_the_peers_sampled_softmax(in_batch, page, device):
    """The ids repeat, and some negatives are their row's positive."""
    queries, items = [torch.randn(rows, 8, device=device, requires_grad=True) for rows in (12, 9)]
    ids = torch.randint(3, 9, (12,), device=device)
    table, positives = page["in_batch_items"](ids, items[ids]) if in_batch else (items, ids)
    negatives = torch.randint(len(table), (12, 5), device=device)
    got = ops.sampled_softmax_loss(queries, table, positives, negatives, 0.5)

    negative_ids, unit_items = (
        ids.unique()[negatives] if in_batch else negatives,
        F.normalize(items, eps=1e-6),
    )
    losses = []
    for query, positive, drawn in zip(queries, ids.tolist(), negative_ids.tolist(), strict=True):
        logits = unit_items[[positive, *(item for item in drawn if item != positive)]] @ query / 0.5
        losses.append(-logits.log_softmax(0)[0])
    found = [
        (loss, torch.autograd.grad(loss.mean(), (queries, items))) for loss in (got, torch.stack(losses))
    ]
    torch.testing.assert_close(*found)


def test_torcheasyrecs_negatives_for_each_sample(device):
    users, items = torch.randn(4, 8, device=device), torch.randn(4 + 4 * 3, 8, device=device)
    candidates = torch.cat([items[:4, None], items[4:].view(4, 3, 8)], 1)
    want = -((candidates * users[:, None]).sum(2) / 0.5).log_softmax(1)[:, 0]
    rows = torch.arange(len(items), device=device)
    got = ops.sampled_softmax_loss(users, items, rows[:4], rows[4:].view(4, -1), 0.5, normalize=False)
    torch.testing.assert_close(got, want)
