"""A user can see which backend serves a call and why, and can turn one off."""

import logging

import pytest
import torch
from launches import recorded_launches
from programs import python

from torchnorm_ops import backends
from torchnorm_ops.kernels.runtime import direct_launch
from torchnorm_ops.kernels.runtime.device import Device


def test_the_log_says_whether_the_kernels_serve(kernels, caplog):
    x = torch.ones(2, 8, device=kernels.device)
    with caplog.at_level(logging.DEBUG, "torchnorm_ops"):
        torch.ops.normops.rms_norm(x)
        torch.ops.normops.rms_norm(x.double())
    assert [line for line in caplog.messages if line.startswith("triton")] == [
        "triton serves _norm",
        f"triton declines _norm, because it has no kernel for torch.float64 on {x.device}",
    ]


def test_the_kernels_can_be_turned_off(kernels, monkeypatch, caplog):
    monkeypatch.setattr(backends, "DISABLED", {"triton"})
    x = torch.randn(2, 8, device=kernels.device)
    with recorded_launches() as launches, caplog.at_level(logging.DEBUG, "torchnorm_ops"):
        torch.testing.assert_close(torch.ops.normops.rms_norm(x), torch.rms_norm(x, (8,), eps=1e-5))
    assert not launches
    assert caplog.messages == ["triton declines _norm, because TORCHNORM_OPS_DISABLE names it"]


def test_the_switch_is_read_at_import_and_keys_the_compile_cache():
    program = (
        "import torch, torchnorm_ops.reference.dropout as dropout;"
        "print(dropout.native_library(), 'cpp_dropout' in torch.compiler.config.cache_key_tag)"
    )
    assert python("-c", program, TORCHNORM_OPS_DISABLE="hopper_matmul, cpp_dropout") == "None True\n"


def test_a_misspelled_backend_is_refused(monkeypatch):
    monkeypatch.setenv(backends.SWITCH, "triton,hopper")
    with pytest.raises(
        RuntimeError, match=r"TORCHNORM_OPS_DISABLE must list some of triton, .*, got hopper$"
    ):
        backends._read_switch()


def test_an_untested_triton_launches_its_own_way(monkeypatch):
    device = Device(sms=1, shared_bytes=1, max_warps=1, nvidia=True, hopper=True)
    monkeypatch.setattr("triton.__version__", "3.8.0")
    assert direct_launch.why_not_direct(device) is None
    monkeypatch.setattr("triton.__version__", "3.60.0")
    assert "untested" in direct_launch.why_not_direct(device)
