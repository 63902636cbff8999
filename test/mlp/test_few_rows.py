"""The matmul for the few rows of a decoding step. The interpreter runs it too."""

import pytest
import torch
from compare import Wrapped, assert_accurate, assert_same, call, run
from launches import count_of, matmul_kernel, recorded_launches
from mlp_inputs import BLOCK, LAYOUTS, laid_out, sized_block

from torchnorm_ops.kernels.runtime.device import device_of
from torchnorm_ops.meta.mlp.matmuls import Gated, WithSkip
from torchnorm_ops.ops.mlp.matmuls import gated, with_skip

BF16, FP16 = torch.bfloat16, torch.float16


@pytest.fixture
def device(kernels):
    if not device_of(torch.empty(0, device=kernels.device)).hopper:
        pytest.skip("needs a Hopper GPU or the interpreter")
    return kernels.device


@pytest.mark.crossing(depth=[8, 328])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(("depth", "width"), [(8, 8), (128, 64), (328, 72), (1160, 136), (2048, 256)])
def test_every_setting_gives_the_bits_of_the_separate_steps(depth, width, dtype, device, poisoned):
    """Sums of small integers are exact in any order."""
    first, second = torch.randint(-1, 2, (2, width, depth), device=device, dtype=dtype) / 8
    for rows in (1, 17, 32):
        x = torch.randint(-1, 2, (rows, depth), device=device, dtype=dtype)
        skip = torch.randn(rows, width, device=device)
        for op, arguments in (
            (gated, Gated(x, first, second, "silu", keeps_projections=False)),
            (gated, Gated(x, first, second, "gelu_tanh", keeps_projections=True)),
            (with_skip, WithSkip(x, first, skip)),
            (with_skip, WithSkip(x, first, skip.to(dtype))),
        ):
            with recorded_launches() as launches:
                found = op(arguments)
            assert count_of("few_rows_matmul", launches) == 1
            with matmul_kernel(hopper=False):
                assert_same(found, op(arguments))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_that_are_not_dense_are_left_to_cublas(layout, device):
    dense = sized_block(5, 72, 136, dtype=FP16, device=device)
    run(BLOCK, dense)  # a prepared launch must not take what it cannot read
    arguments = laid_out(dense, layout)
    with recorded_launches() as launches:
        found = run(BLOCK, arguments)
    assert count_of("few_rows_matmul", launches) == (2 if layout == "stacked" else 1)
    assert_accurate(BLOCK, arguments, found)


@pytest.mark.parametrize(("rows", "hidden_size", "count"), [(32, 136, 2), (33, 136, 0), (1, 2560, 1)])
def test_it_leaves_more_rows_and_a_deep_narrow_weight_to_others(rows, hidden_size, count, device):
    with recorded_launches(start=False) as launches:
        BLOCK.op(**sized_block(rows, 8, hidden_size, dtype=FP16, device=device))
    assert count_of("few_rows_matmul", launches) == count


def test_a_compiled_decoding_step_takes_it(device):
    arguments = sized_block(1, 72, 136, dtype=FP16, device=device)
    module = Wrapped(BLOCK.op, arguments)
    compiled = module.through(torch.compile(module, fullgraph=True, dynamic=False))
    call(compiled, arguments)
    with recorded_launches() as launches:
        found = call(compiled, arguments)
    assert count_of("few_rows_matmul", launches) == 2
    torch.testing.assert_close(found, call(BLOCK.op, arguments))
