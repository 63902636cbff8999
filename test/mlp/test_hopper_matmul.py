"""The matmul with epilogues, against cuBLAS followed by the same step. Only a Hopper GPU runs it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from compare import Wrapped, assert_accurate, assert_same, call, ones, run
from cuda_graphs import capture
from hopper_inputs import needs_hopper
from launches import count_of, matmul_kernel, recorded_launches
from mlp_inputs import BLOCK, LAYOUTS, laid_out, sized_block

from torchnorm_ops.meta.hstu.layer_steps import ProductAndSilu, Silu
from torchnorm_ops.meta.mlp.matmuls import Gated, GateGradients, WithSkip
from torchnorm_ops.ops.hstu.layer_steps import product_and_silu, silu
from torchnorm_ops.ops.mlp.matmuls import gate_gradients, gated, with_skip

BF16, FP16 = torch.bfloat16, torch.float16
pytestmark = [needs_hopper, pytest.mark.usefixtures("ends_if_it_hangs")]


def integers(*shape, dtype=BF16):
    """Their products' sums are exact in any order, so both ways must give the same bits."""
    return torch.randint(-1, 2, shape, device="cuda", dtype=dtype)


def assert_both_ways_agree(op, arguments):
    with matmul_kernel(hopper=True), recorded_launches() as launches:
        found = op(arguments)
    assert count_of("hopper_matmul", launches) == 1
    with matmul_kernel(hopper=False):
        assert_same(found, op(arguments))


def block(rows=700, **options):
    return sized_block(rows, 136, 328, dtype=BF16, device="cuda", **options)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize(("depth", "width"), [(8, 8), (72, 328), (136, 1160), (1024, 512)])
def test_every_setting_gives_the_bits_of_the_separate_steps(depth, width, activation, dtype, poisoned):
    """The rows end within either consumer's share, in a short band, and after many tiles for each program."""
    first, second = integers(2, width, depth, dtype=dtype) / 8
    for rows in (1, 64, 200, 17 * 128 + 5, 50_001):
        x, (gate, up) = (
            integers(rows, depth, dtype=dtype),
            torch.randn(2, rows, width, device="cuda").to(dtype),
        )
        for writes_all in (False, True):
            assert_both_ways_agree(gated, Gated(x, first, second, activation, writes_all))
            gradients = GateGradients(x, first.T.contiguous(), gate, up, activation, writes_all)
            assert_both_ways_agree(gate_gradients, gradients)
        assert_both_ways_agree(with_skip, WithSkip(x, first, gate.float() if activation == "silu" else gate))
        assert_both_ways_agree(with_skip, WithSkip(x, first, gate))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    ("depth", "width", "plain_columns"), [(8, 8, 0), (72, 328, 80), (136, 1160, 72), (1024, 2048, 512)]
)
def test_the_projection_rounds_once(depth, width, plain_columns, dtype, poisoned):
    """The sums are exact in float32 alone, so the bias must be added before the rounding."""
    weight, bias = integers(depth, width, dtype=dtype) * 37, integers(width, dtype=dtype) * 3
    for rows in (1, 64, 200, 17 * 128 + 5, 50_001):
        x = integers(rows, depth, dtype=dtype) * 11
        for given in (bias, None):
            arguments = ProductAndSilu(x / 512, weight, None if given is None else given / 512, plain_columns)
            with matmul_kernel(hopper=True), recorded_launches() as launches:
                y, silu_y = product_and_silu(arguments)
            want = (x.float() @ weight.float() + (0 if given is None else given)) / 512
            assert count_of("hopper_matmul", launches) == 1
            assert_same((y, silu_y), (want.to(dtype), silu(Silu(y[:, plain_columns:])).y))


def test_a_projection_of_no_rows():
    with matmul_kernel(hopper=True):
        y, silu_y = product_and_silu(ProductAndSilu(integers(0, 72), integers(72, 328), integers(328), 64))
    assert (y.shape, silu_y.shape) == ((0, 328), (0, 264))


@pytest.mark.parametrize("name", ["x", "weight", "bias"])
@pytest.mark.parametrize("is_shifted", [True, False], ids=["shifted", "with gaps"])
def test_a_projection_that_it_cannot_read_is_left_to_cublas(name, is_shifted):
    arguments = ProductAndSilu(integers(300, 72), integers(72, 328), integers(328), plain_columns=64)
    dense = getattr(arguments, name)
    room = dense.new_empty(2 * dense.numel())
    view = room[1 : 1 + dense.numel()] if is_shifted else room[::2]
    with matmul_kernel(hopper=True):
        want = product_and_silu(arguments)
        setattr(arguments, name, view.view_as(dense).copy_(dense))
        assert_same(product_and_silu(arguments), want)


@pytest.mark.release
@pytest.mark.parametrize("hopper", [True, False])
def test_matrices_past_two_billion_elements(hopper):
    x, weight = integers(2**20 + 3, 8), integers(2056, 8)

    def last_rows(x):
        (hidden, _, _) = gated(Gated(x, weight, weight, "silu", keeps_projections=False))
        gradients = gate_gradients(GateGradients(x, weight.T.contiguous(), hidden, hidden, "silu", False))
        found = [matrix[-200:].clone() for matrix in (hidden, *gradients[:2])]
        return *found, with_skip(WithSkip(hidden.round_(), weight.T.contiguous(), x)).out[-200:]

    with matmul_kernel(hopper):
        assert_same(last_rows(x), last_rows(x[-200:]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_of_one_weight_are_read_in_place_or_left_to_cublas(layout):
    arguments = laid_out(block(), layout)
    with matmul_kernel(hopper=True):
        run(BLOCK, block())  # a prepared launch must not take what it cannot read
        with recorded_launches() as launches:
            found = run(BLOCK, arguments)
    assert count_of("hopper_matmul", launches) == (3 if layout in ("stacked", "interleaved") else 2)
    assert_accurate(BLOCK, arguments, found)


def test_it_is_repeatable_and_a_graph_replays_on_new_data():
    arguments = block(rows=30_000)
    with matmul_kernel(hopper=True):
        graph, captured = capture(lambda: run(BLOCK, arguments, cotangent=ones))
        for _ in range(5):
            arguments["x"].normal_()
            graph.replay()
            assert_same(captured, run(BLOCK, arguments, cotangent=ones))


def test_descriptors_can_be_the_first_work_of_a_thread():
    """Such a thread has no CUDA context yet."""
    arguments = WithSkip(*integers(3, 128, 128))
    with matmul_kernel(hopper=True):
        want, _ = with_skip(arguments), with_skip(arguments)
        del _  # which leaves memory that takes no call to the driver
        with ThreadPoolExecutor(1) as thread:
            assert_same(thread.submit(with_skip, arguments).result(), want)


def test_one_graph_takes_it_for_many_rows_and_cublas_for_few():
    module = Wrapped(BLOCK.op, block())
    compiled = module.through(torch.compile(module, fullgraph=True, dynamic=True))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows, count in ((264 * 128, 2), (7, 0)):
            arguments = sized_block(rows, 256, 512, dtype=BF16, device="cuda")
            call(compiled, arguments)
            with recorded_launches() as launches:
                found = call(compiled, arguments)
            assert count_of("hopper_matmul", launches) == count
            torch.testing.assert_close(found, call(BLOCK.op, arguments), rtol=0.02, atol=0.02)
