"""The gradients of `cos`, `sin` and `rowscale`, which the other tests leave frozen, as most models do."""

import compare
import pytest
import table
import torch
from compare import Wrapped, assert_accurate, assert_same, call, compile_backend, resolve, run, trained
from jagged import OFFSETS, ROWS, for_each_row, on_jagged
from launches import recorded_launches
from rope_inputs import ALONE, BY_POSITION, EVERY_FORM, ROPE, heads_of
from torch.utils.checkpoint import checkpoint

SCALED = [table.entry(f"dropout_add_{norm}_norm") for norm in ("layer", "rms")]
ROPES = [
    *table.samples([ROPE.entry, ALONE.entry]),
    *BY_POSITION,
    table.Sample(ALONE.entry, ("half_tables", "interleaved")),
]
# With prenorm, backward keeps x0 only for the rowscale.
ROWSCALES = [table.Sample(SCALED[0], ("rowscale",)), table.Sample(SCALED[1], ("rowscale", "prenorm"))]
SAMPLES = [*ROPES, *table.samples(SCALED[:1], ("rich",)), *ROWSCALES]
each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda s: "-".join([s.name, *s.flags]))


@pytest.fixture(autouse=True)
def nothing_is_frozen(monkeypatch):
    monkeypatch.setattr(compare, "FROZEN", ())


@each_sample
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_they_are_accurate(sample, dtype, backend, poisoned):
    arguments = sample(dtype=dtype, device=backend.device)
    got = run(sample, arguments)
    assert got.keys() & {"dcos", "drowscale"}
    assert_accurate(sample, arguments, got)


@each_sample
def test_training_them_changes_no_result(sample, backend):
    arguments = sample(dtype=torch.float16, device=backend.device)
    results = [value for name, value in run(sample, arguments).items() if name.startswith("result")]
    assert_same(results, list(call(sample.op, arguments)))


@pytest.mark.crossing(size=[80, 7, 9])
@EVERY_FORM
@pytest.mark.parametrize(
    ("heads", "size", "rotated"), [(4, 128, 128), (3, 80, 32), (3, 7, 2), (2, 9, 0), (2, 2100, 2080)], ids=str
)
def test_head_sizes_and_partial_rotation(heads, size, rotated, interleaved, across_heads, backend, poisoned):
    options = dict(interleaved=interleaved, across_heads=across_heads)
    assert_accurate(ROPE, heads_of(backend.device, (2, 5), heads, size, rotated, (5,), **options))


@pytest.mark.parametrize("frozen", [("cos",), ("sin",), ("x", "weight"), ("cos", "sin")], ids=str)
def test_any_of_them_may_be_frozen(frozen, kernels, monkeypatch, poisoned):
    monkeypatch.setattr(compare, "FROZEN", frozen)
    with recorded_launches() as launches:
        assert_accurate(ROPE, heads_of(kernels.device, (5,), 3, 8, 8))
    assert ("rotary_table_gradients" in {launch.name for launch in launches}) == (frozen != ("cos", "sin"))


@pytest.mark.crossing(width=[1, 300, 4096])
@pytest.mark.parametrize("sample", ROWSCALES, ids=["layer", "rms"])
@pytest.mark.parametrize("width", [1, 300, 4096, 14368, 16384, 40001])
def test_a_rowscale_at_any_width(sample, width, kernels, poisoned):
    assert_accurate(sample, sample((601 if kernels.device == "cuda" else 2,), width, device=kernels.device))


@each_sample
def test_second_derivatives(sample):
    module = Wrapped(sample.op, arguments := resolve(sample((2,), 8, dtype=torch.float64)))
    module.fixed |= dict.fromkeys(module.fixed.keys() & {"out_dtype"})
    module.fixed |= {name: False for name in module.fixed if name.startswith(("round", "return"))}
    inputs = module.inputs(trained(arguments))
    assert torch.autograd.gradgradcheck(lambda *given: module(*given)[0], inputs, fast_mode=True)


def test_a_rowscale_of_zero_has_a_gradient_too(backend):
    sample = ROWSCALES[0]
    arguments = sample(device=backend.device)
    arguments["rowscale"][0] = 0
    assert run(sample, arguments)["drowscale"][0].count_nonzero()
    assert_accurate(sample, arguments)


@each_sample
def test_compiled(sample, device):
    module = Wrapped(sample.op, arguments := resolve(sample(device=device)))
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=compile_backend(device))
    assert_accurate(sample, arguments, run(sample, arguments, module.through(compiled)))


@each_sample
def test_jagged(sample, device):
    arguments = for_each_row(sample, (ROWS,), device=device)
    jagged = on_jagged(sample.op, torch.tensor(OFFSETS, device=device))
    assert_accurate(sample, arguments, run(sample, arguments, jagged))


def test_a_block_may_hand_its_tables_on_under_reentrant_checkpointing(device):
    """Whatever leaves such a block requires a gradient."""

    def block(x, cos, sin):
        return ROPE.op(x, None, cos, sin), cos, sin

    def gradient(through):
        arguments = heads_of(device, (5,), 2, 8, 8)
        x = arguments["x"].requires_grad_()
        through(block, *through(block, x, arguments["cos"], arguments["sin"]))[0].square().sum().backward()
        return x.grad

    want = gradient(lambda function, *inputs: function(*inputs))
    assert_same(gradient(lambda *inputs: checkpoint(*inputs, use_reentrant=True)), want)
