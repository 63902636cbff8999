"""A repeated call replays the launches of the first, and must give what a first call would."""

import pytest
import torch
from compare import assert_accurate, assert_same, cotangent, map_floats, run
from table import ROW_OPS, each, each_rich, entry

from torchnorm_ops.kernels import launcher, replay
from torchnorm_ops.ops import norm

ops = torch.ops.normops


def check_replay(sample, arguments, monkeypatch):
    run(sample, arguments)
    monkeypatch.setattr(launcher, "run", None)  # a call that is not replayed fails
    assert_accurate(sample, map_floats(cotangent, arguments) | ({"seed": 9} if "seed" in arguments else {}))


@each(ROW_OPS)
def test_new_data_and_a_new_seed(sample, kernels, monkeypatch):
    check_replay(sample, sample(device=kernels.device), monkeypatch)


@each_rich([entry("rms_norm")])
def test_wide_rows(sample, kernels, monkeypatch):
    check_replay(sample, sample((2,), 16385, device=kernels.device), monkeypatch)


def test_each_layout_and_scalar_has_its_own_recording(kernels):
    buffer = torch.randn(2048, device=kernels.device)
    dense = buffer[:256].view(16, 16)
    for _ in range(2):
        for x in (dense, dense.T, dense.half(), dense[:8], buffer[1:257].view(16, 16), dense[:, :8]):
            for eps in (1e-5, 1.0):
                want = torch.nn.functional.rms_norm(x, x.shape[-1:], eps=eps)
                torch.testing.assert_close(ops.rms_norm(x, eps=eps), want)
        buffer.normal_()


def test_a_lazily_negated_tensor_is_not_taken_for_a_plain_one(kernels):
    x, weight = torch.randn(2, 16, device=kernels.device)
    want = -ops.rms_norm(x, weight)
    assert_same(ops.rms_norm(x._neg_view(), weight), want)
    assert_same(ops.rms_norm(x, weight._neg_view()), want)


def test_inputs_that_were_one_tensor_may_later_differ(kernels):
    x, u = torch.randn(2, 4, 16, device=kernels.device)
    normed = ops.layer_norm_mul_dropout(x, x, None, None, 1e-5, 0.0, False) / x
    torch.testing.assert_close(ops.layer_norm_mul_dropout(x, u, None, None, 1e-5, 0.0, False), normed * u)


def test_arguments_are_still_checked(kernels):
    x, weight = torch.ones(2, 8, device=kernels.device), torch.ones(8, device=kernels.device)
    assert_same(ops.rms_norm(x, weight), ops.rms_norm(x, weight))
    for bad in (weight[:7], weight.to("meta"), weight.int()):
        with pytest.raises(RuntimeError, match="weight must"):
            ops.rms_norm(x, bad)


def test_recordings_are_bounded(kernels, monkeypatch):
    monkeypatch.setattr(replay, "_MOST_SIGNATURES", 3)
    for rows in range(1, 9):
        ops.rms_norm(torch.ones(rows, 8, device=kernels.device))
        assert 1 <= len(norm.forward.replayer.recordings) <= 3
