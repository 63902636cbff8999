"""`rope` alone, and the half tables and positions that it shares with `rms_norm_rope`."""

import compare
import pytest
import table
import torch
from compare import Wrapped, assert_accurate, assert_same, compile_backend, cotangent, run
from exports import decomposed
from interpreter import programs_in_reverse
from launches import recorded_launches
from rope_inputs import ALONE, BY_POSITION, ROPE, heads_of

ops = torch.ops.normops
BOTH_OPS = pytest.mark.parametrize("sample", [ALONE, ROPE], ids=["alone", "normed"])
BOTH_PAIRINGS = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
each_by_position = pytest.mark.parametrize("sample", BY_POSITION, ids=["alone", "normed"])


@pytest.fixture
def tables_train(monkeypatch):
    monkeypatch.setattr(compare, "FROZEN", ())


def arguments_for(sample, *args, **kwargs):
    arguments = heads_of(*args, **kwargs)
    return arguments if sample is ROPE else {name: v for name, v in arguments.items() if name != "weight"}


@pytest.mark.parametrize(
    ("interleaved", "want"),
    [(False, [-3, 2, 1, 4, 5]), (True, [-2, 1, 3, 4, 5])],
    ids=["halves", "interleaved"],
)
def test_a_half_table_turns_each_pair_by_its_own_angle(interleaved, want, backend):
    x, cos = torch.arange(1.0, 6, device=backend.device)[None], torch.arange(2.0, device=backend.device)
    assert ops.rope(x, cos, 1 - cos, interleaved=interleaved, half_tables=True).tolist() == [want]


@pytest.mark.crossing(ops=["rope", "rms_norm_rope"], size=[80, 7, 9])
@BOTH_OPS
@BOTH_PAIRINGS
@pytest.mark.parametrize("half_tables", [False, True])
@pytest.mark.parametrize(
    ("size", "rotated"),
    [*[(size, size) for size in (64, 72, 80, 96, 128, 160)], (80, 32), (96, 24), (7, 4), (10, 6), (9, 0)],
    ids=str,
)
def test_head_sizes(sample, size, rotated, half_tables, interleaved, backend, poisoned, tables_train):
    options = dict(interleaved=interleaved, half_tables=half_tables)
    arguments = arguments_for(sample, backend.device, (2, 7), 5, size, rotated // (1 + half_tables), (7,))
    dtype = torch.bfloat16 if backend.device == "cuda" else torch.float16
    assert_accurate(sample, compare.map_floats(lambda tensor: tensor.to(dtype), arguments) | options)
    assert_accurate(sample, arguments | options)


@BOTH_PAIRINGS
@pytest.mark.parametrize(("heads", "size"), [(3, 2), (5, 16), (67, 128), (67, 272)], ids=str)
def test_a_half_table_is_a_whole_one_with_each_value_twice(heads, size, interleaved, kernels, poisoned):
    """Across the heads: with several tokens in a tile, and with one in chunks."""
    options = dict(interleaved=interleaved, across_heads=True)
    half = heads_of(kernels.device, (3,), heads, size, size // 2, half_tables=True, **options)
    whole = {
        name: half[name].repeat_interleave(2, -1) if interleaved else half[name].repeat(1, 2)
        for name in ("cos", "sin")
    }
    torch.testing.assert_close(run(ROPE, half), run(ROPE, half | whole | dict(half_tables=False)))


@BOTH_OPS
@pytest.mark.parametrize("shape", [(), (4,), (3, 1), (2, 1, 1), (2, 1, 4), (1, 3, 4), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_every_way_to_broadcast_the_positions(sample, shape, dtype, backend, poisoned, tables_train):
    positions = table.Data(device=backend.device).integers(0, 9, *shape).to(dtype)
    assert_accurate(
        sample, arguments_for(sample, backend.device, (2, 3, 4), 2, 8, 8, (9,), positions=positions)
    )


@pytest.mark.parametrize("layout", ["packed", "heads first"])
def test_it_is_one_pass_each_way_over_views(layout, kernels):
    """The tables are the halves of one cache, and the batch shares the positions."""
    data = table.Data(device=kernels.device)
    x = data.randn(3, 5, 6, 32)[:, :, 1:5] if layout == "packed" else data.randn(3, 4, 5, 32).transpose(1, 2)
    (cos, sin), dy = data.randn(9, 32).chunk(2, -1), data.randn(3, 4, 5, 32).transpose(1, 2)
    shared = dict(cos=cos, sin=sin, positions=data.integers(0, 9, 5))
    arguments = dict(shared, x=x, half_tables=True)
    with recorded_launches() as launches:
        got = run(ALONE, arguments, cotangent=lambda *_: dy)
    assert_accurate(ALONE, arguments, got, cotangent=lambda result, _: dy.to(result.dtype))
    assert got["result 0"].is_contiguous()
    for launch, heads in zip(launches, (x, dy), strict=True):
        for name, view in dict(shared, x=heads).items():
            assert launch.arguments[f"{name}_ptr"].data_ptr() == view.data_ptr(), name


def test_backward_keeps_x_only_for_the_tables(backend):
    arguments = ALONE(device=backend.device)
    x = arguments["x"].requires_grad_()
    for trains_sin in (False, True):
        arguments["sin"].requires_grad_(trains_sin)
        y = ALONE.op(**arguments)
        assert any(saved is x for saved in y.grad_fn.saved_tensors) == trains_sin


@pytest.mark.parametrize("frozen", [("cos",), ("sin",), ("x",)], ids=str)
@each_by_position
def test_any_input_may_be_frozen(sample, frozen, kernels, monkeypatch, poisoned):
    monkeypatch.setattr(compare, "FROZEN", frozen)
    assert_accurate(sample, sample(device=kernels.device))


@each_by_position
def test_repeated_positions_give_repeatable_table_gradients(sample, backend, poisoned, tables_train):
    """Most tokens share a position, so its sum has pieces."""
    arguments = sample((50_000 if backend.device == "cuda" else 200,), device=backend.device)
    arguments["positions"][20:] = 3
    first = run(sample, arguments)
    assert_accurate(sample, arguments, first)
    assert not first["dcos"][-1].any()
    with programs_in_reverse():
        assert_same(run(sample, arguments), first)


@each_by_position
def test_an_empty_batch_needs_no_position(sample, backend, poisoned, tables_train):
    got = run(sample, arguments := sample((3, 0), device=backend.device))
    assert_same((got["dcos"], got["dsin"]), (torch.zeros_like(arguments["cos"]),) * 2)


@each_by_position
@pytest.mark.parametrize("rows", [7, 0])
def test_kernels_stay_in_bounds_on_bad_positions(sample, rows, kernels, disarmed, poisoned, tables_train):
    """Such a token's tables count as zeros, and it adds to no gradient. The tables lie between NaNs."""
    arguments = sample((5,), device=kernels.device)
    for name in ("cos", "sin"):
        arguments[name] = torch.nn.functional.pad(arguments[name][:rows], (0, 0, 1, 1), value=torch.nan)[1:-1]
    arguments["positions"] = torch.tensor([-1, rows, 2**32, 2**63 - 1, -(2**63)], device=kernels.device)
    got = run(sample, arguments)
    assert not got["result 0"][..., :16].any()
    assert got["dx"].isfinite().all()
    assert not got["dcos"].any() and not got["dsin"].any()


def test_a_position_may_lie_beyond_32_bits_of_a_table(backend):
    arguments = BY_POSITION[0]((3,), 16, dtype=torch.float16, device=backend.device)
    arguments |= dict(positions=torch.tensor([2, 0, 1], dtype=torch.int32, device=backend.device))
    arguments |= {name: arguments[name][:3] for name in ("cos", "sin")}
    far = arguments["cos"].new_empty(2**31 + 16).as_strided((3, 16), (2**30, 1)).copy_(arguments["cos"])
    assert_same(run(ALONE, arguments | dict(cos=far)), run(ALONE, arguments))


@each_by_position
def test_a_decomposed_program_can_train_its_tables(sample, device, tables_train):
    module = Wrapped(sample.op, arguments := sample(device=device))
    program = module.through(decomposed(module, module.inputs(arguments)))
    assert_accurate(sample, arguments, run(sample, arguments, program))


@each_by_position
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_of_kernels_serves_any_tokens_and_tables(sample, traced_kernels, tables_train):
    module, device = Wrapped(sample.op, sample()), traced_kernels.device
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=compile_backend(device))
    for lead, copies in (((3, 5), 1), ((4, 9), 2)):
        arguments = sample(lead, device=device)
        arguments |= {name: arguments[name].repeat(copies, 1) for name in ("cos", "sin")}
        assert_accurate(sample, arguments, run(sample, arguments, module.through(compiled)))


def test_positions_may_be_mapped(device):
    arguments = BY_POSITION[0](device=device)
    both = torch.stack([arguments.pop("positions"), torch.arange(5, device=device)])
    mapped = torch.vmap(lambda positions: ops.rope(**arguments, positions=positions))(both)
    torch.testing.assert_close(mapped, torch.stack([ops.rope(**arguments, positions=one) for one in both]))


def test_jagged_positions_have_the_dimensions_before_the_heads():
    offsets, cos = torch.tensor([0, 1, 3]), torch.ones(4, 8)
    x = torch.nested.nested_tensor_from_jagged(torch.ones(3, 3, 2, 8), offsets)
    with pytest.raises(RuntimeError, match="positions must have shape"):
        ops.rope(x, cos, cos, positions=torch.nested.nested_tensor_from_jagged(torch.arange(3), offsets))


def test_columns_that_do_not_rotate_keep_their_values(backend):
    arguments = arguments_for(ALONE, backend.device, (3,), 2, 24, 8)
    arguments["x"][..., 8:11] = torch.tensor([torch.inf, -torch.inf, 0.0])
    got = run(ALONE, arguments)
    assert_same(got["result 0"][..., 8:], arguments["x"][..., 8:])
    assert_same(got["dx"][..., 8:], cotangent(arguments["x"])[..., 8:])


@pytest.mark.cuda
def test_more_than_2_to_the_31_elements():
    x = torch.randn(2**20 + 3, 26, 80, dtype=torch.bfloat16, device="cuda")
    cos, sin = torch.randn(2, 9, 80, device="cuda")
    positions = torch.arange(len(x), device="cuda") % 9
    tail = ops.rope(x[-3:], cos, sin, positions=positions[-3:])
    assert_same(ops.rope(x, cos, sin, positions=positions)[-3:], tail)
