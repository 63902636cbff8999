"""The rule that judges every result must itself reject wrong ones."""

import pytest
import table
import torch
from compare import assert_accurate, map_floats, run
from table import ROW_OPS, each

# The rule must leave the others room for their inner roundings. test_rounding.py holds them to the bit.
ROUND_ONCE = [entry for entry in ROW_OPS if not (entry.rounds_inside("result 0", {}) or entry.quantizes)]


def assert_rejected(sample, arguments, name, corrupt, reason):
    got = run(sample, arguments)
    assert_accurate(sample, arguments, got)
    with pytest.raises(AssertionError, match=f"{name}: {reason}"):
        assert_accurate(sample, arguments, got | {name: corrupt(got[name])})


@each(ROUND_ONCE, ("base",))
def test_a_result_that_is_slightly_off(sample):
    assert_rejected(sample, sample(dtype=torch.bfloat16), "result 0", lambda y: y * 1.015, ".*off by")


@each(ROUND_ONCE, ("base",))
def test_a_result_whose_smallest_tenth_is_zero(sample):
    def zeroed(y):
        return y * (y.abs() > y[y != 0].abs().float().quantile(0.1))

    assert_rejected(sample, sample(dtype=torch.bfloat16), "result 0", zeroed, ".*off by")


@each([entry for entry in ROUND_ONCE if {"weight", "weight0"} & table.Sample(entry)().keys()], ("base",))
def test_a_float32_gradient_that_went_through_float16(sample):
    arguments = map_floats(lambda tensor: tensor.half() if tensor.dim() > 1 else tensor, sample())
    name = "dweight0" if "weight0" in arguments else "dweight"
    assert_rejected(sample, arguments, name, lambda grad: grad.half().float(), "an element is off by")


@each(table.FLOAT8_OPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_float8_values_or_scales_that_are_one_step_off(sample, dtype):
    arguments = sample(dtype=dtype)
    got = run(sample, arguments)
    toward_zero = got["result 0"].to(torch.float8_e4m3fn)
    toward_zero.view(torch.uint8)[0, 0, 0] -= 1
    for change in ({"result 0": toward_zero.float()}, {"result 1": got["result 1"] * 1.001}):
        with pytest.raises(AssertionError, match="not equal"):
            assert_accurate(sample, arguments, got | change)


@each(table.OPS, ("base",))
def test_a_result_of_another_dtype(sample):
    assert_rejected(sample, sample(dtype=torch.bfloat16), "result 0", torch.Tensor.double, "has the dtype")
