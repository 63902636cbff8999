"""Where an op, its launch and its kernel disagree on a name, the first call raises and says which."""

import dataclasses
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from torchnorm_ops.kernels.rows import norm as kernels_of_norm
from torchnorm_ops.kernels.rows.tiling.work import Work
from torchnorm_ops.kernels.runtime import triton_internals
from torchnorm_ops.kernels.runtime.device import device_of
from torchnorm_ops.kernels.runtime.launcher import Launcher, check_written
from torchnorm_ops.library.kernel_op import KernelOp
from torchnorm_ops.library.public import public_op
from torchnorm_ops.library.rows import Rows
from torchnorm_ops.library.sharding import by_rows
from torchnorm_ops.meta import norm as meta


@pytest.fixture
def x(kernels):
    return torch.ones(2, 8, device=kernels.device, requires_grad=True)


def rename_parameter(monkeypatch, kernel, old, new):
    names_of = triton_internals.parameter_names
    renamed = [new if name == old else name for name in names_of(kernel)]
    monkeypatch.setattr(
        triton_internals, "parameter_names", lambda k: renamed if k is kernel else names_of(k)
    )


@pytest.mark.parametrize(
    ("kernel", "old", "new", "message"),
    [
        ("norm_forward", "weight_ptr", "gain_ptr", r"norm_forward has no pointer for \['weight'\]"),
        ("norm_forward", "bias_ptr", "shift_ptr", r"nothing fills the parameters \['shift_ptr'\]"),
        ("norm_forward", "y_ptr", "out_ptr", r"nothing fills the parameters \['out_ptr'\]"),
        ("norm_backward", "dweight_ptr", "dgain_ptr", r"nothing fills the parameters \['dgain_ptr'\]"),
    ],
)
def test_a_renamed_parameter(kernel, old, new, message, x, monkeypatch):
    rename_parameter(monkeypatch, getattr(kernels_of_norm, kernel), old, new)
    with pytest.raises(TypeError, match=message):
        torch.ops.normops.rms_norm(x, x[0]).sum().backward()


def test_a_result_that_no_kernel_writes(x):
    class Results(NamedTuple):
        y: Tensor
        stats: Tensor
        skip: Tensor
        peak: Tensor

    with pytest.raises(TypeError, match=r"norm_forward has no parameters \['peak_ptr'\]"):
        kernels_of_norm._prepare_forward(
            kernels_of_norm.norm_forward, meta.Forward(x), Results, Work.LEAN, skip_bias_ptr=None
        )


def test_a_gradient_that_no_kernel_makes(x):
    Gradients = NamedTuple("Gradients", [(name, bool) for name in (*meta.Gradients._fields, "shift")])
    needs = Gradients(x=True, weight=False, bias=False, dskip_sums=False, shift=True)
    with pytest.raises(TypeError, match=r"norm_backward differ from the op's in \['shift'\]"):
        kernels_of_norm.prepare_backward(meta.Backward(x, stats=x, dy=x, needs=needs))
    with pytest.raises(TypeError, match=r"does not write the results \['shift'\]"):
        check_written("a kernel", needs, written=("x",))


def test_a_float_cannot_be_compiled_in(x):
    """It would go stale, since calls with another value share the launch."""
    constants = dict.fromkeys(triton_internals.parameter_names(kernels_of_norm.norm_forward)) | dict(eps=0.5)
    with pytest.raises(TypeError, match=r"must get \['eps'\] at each launch"):
        Launcher(kernels_of_norm.norm_forward, device_of(x), constants=constants, warps=1).launch((1, 1))


def test_rows_that_an_op_does_not_have():
    rows = Rows(per_row=("z",))
    with pytest.raises(TypeError, match="must take z first, got x"):
        public_op("never_registered", rows=rows)(dataclasses.make_dataclass("Call", [("x", Tensor)]))
    with pytest.raises(TypeError, match=r"lacks \['z'\]"):
        KernelOp(
            "_never_registered",
            meta.Forward,
            meta.Results,
            allocate=None,
            formula=None,
            prepare=None,
            shard=by_rows(rows),
        )
