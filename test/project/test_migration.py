"""The migration page's mask recipes, against each library's mask written out a pair at a time."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from programs import ROOT
from sequence_parts import batch_of_parts, dense_mask

import torchnorm_ops  # noqa: F401
from examples.masks import grouped_target_ranges, semi_local_ranges

# Each sequence's context, history and targets.
PARTS = [(2, 7, 5), (0, 0, 0), (0, 6, 0), (3, 0, 2), (0, 0, 4), (1, 1, 1), (0, 5, 3), (4, 2, 7)]


@pytest.fixture(scope="module")
def page():
    """What the page's Python blocks define."""
    text, names = (ROOT / "docs/migration.md").read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)), names)
    return names


def check(sees, device, parts=PARTS, **mask):
    """`hstu_mha` with these mask arguments attends to the pairs that `sees` allows, and to no others."""
    offsets, tokens, _, _ = batch_of_parts(parts, device)
    q, k, v = torch.randn(3, tokens, 1, 8, device=device)
    weights = F.silu(0.5 * q[:, 0] @ k[:, 0].T) * dense_mask(sees, parts).to(device) / 16
    out = torch.ops.normops.hstu_mha(16, 0.5, q, k, v, offsets, **mask)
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
