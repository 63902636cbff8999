"""Jagged nested tensors give what their rows would, and other layouts are refused."""

import itertools

import pytest
import table
import torch
from compare import Wrapped, assert_accurate, assert_same, call, compile_backend, resolve, run
from errors import message
from jagged import OFFSETS, ROWS, for_each_row, from_jagged, nest, on_jagged, row_operands, shared_operands
from table import HSTU_OPS, MLP_OPS, ROW_OPS, each, each_rich, one_per_private_op

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors is in prototype|support is in beta)")

ops = torch.ops.normops


def compile_for(device):
    return torch.compile(fullgraph=True, backend=compile_backend(device))


@each_rich(ROW_OPS + MLP_OPS)
def test_results_and_gradients(sample, backend):
    arguments = for_each_row(sample, (ROWS,), device=backend.device)
    jagged = on_jagged(sample.op, torch.tensor(OFFSETS, device=backend.device))
    assert_accurate(sample, arguments, run(sample, arguments, jagged))


@each_rich(one_per_private_op(ROW_OPS + MLP_OPS))
@pytest.mark.parametrize(
    ("lead", "offsets", "dim"),
    [((ROWS, 2), OFFSETS, 1), ((2, ROWS), OFFSETS, 2), ((0,), [0, 0], 1)],
    ids=["heads", "heads first", "empty"],
)
def test_other_shapes(sample, lead, offsets, dim, device):
    arguments = for_each_row(sample, lead, device=device)
    jagged = on_jagged(sample.op, torch.tensor(offsets, device=device), dim=dim)
    assert_same(run(sample, arguments, jagged), run(sample, arguments))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_block_trains_as_with_pytorchs_norm(compiled, device):
    def gradients(norm):
        def block(x, weight):
            x = x.unflatten(-1, (2, 4))
            return x + norm(x, weight)

        torch.manual_seed(0)
        parts = [torch.randn(length, 8) for length in (3, 1, 4)]
        x = torch.nested.nested_tensor(parts, layout=torch.jagged, device=device, requires_grad=True)
        weight = torch.randn(4, device=device, requires_grad=True)
        y = (compile_for(device)(block) if compiled else block)(x, weight)
        y.values().square().sum().backward()
        return y.values(), x.grad.values(), weight.grad, y._maybe_max_seqlen

    want = gradients(lambda x, weight: torch.nn.functional.layer_norm(x, (4,), weight))
    torch.testing.assert_close(gradients(ops.layer_norm), want, rtol=1e-4, atol=1e-4)


@pytest.mark.crossing
@each_rich(one_per_private_op(ROW_OPS + MLP_OPS))
def test_one_graph_serves_every_batch(sample, device):
    module = Wrapped(sample.op, sample())
    backend = "inductor" if sample.private_op == "_norm" else compile_backend(device)
    compiled = module.through(torch.compile(module, fullgraph=True, dynamic=True, backend=backend))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for offsets in (OFFSETS, [0, 7, 11]):
            arguments = for_each_row(sample, (offsets[-1],), device=device)
            jagged = on_jagged(compiled, torch.tensor(offsets, device=device))
            assert_accurate(sample, arguments, run(sample, arguments, jagged))


@each_rich(one_per_private_op(ROW_OPS + MLP_OPS))
def test_inference_mode(sample, device):
    arguments, offsets = for_each_row(sample, (ROWS,), device=device), torch.tensor(OFFSETS, device=device)
    want, made_outside = call(sample.op, arguments), nest(arguments, offsets)
    with torch.inference_mode():
        for inputs in (made_outside, nest(for_each_row(sample, (ROWS,), device=device), offsets)):
            assert_same([r.values() if r.is_nested else r for r in call(sample.op, inputs)], want)


@each([entry for entry in one_per_private_op(ROW_OPS + MLP_OPS) if not entry.quantizes])  # see test_float8.py
@pytest.mark.parametrize("dim", [1, 2])
def test_what_lies_in_holes_reaches_nothing(sample, dim, device):
    check_holes(sample, dim, device)


@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize("compiled", [False, True])
def test_each_sequence_may_have_its_own_modulators(dim, compiled, device):
    sample, offsets = (
        table.Sample(table.entry("add_modulated_rms_norm")),
        torch.tensor(OFFSETS, device=device),
    )
    arguments = sample((ROWS, 2) if dim == 1 else (2, ROWS), device=device)
    data, heads = table.Data(device=device), (1, 2) if dim == 1 else (2, 1)
    arguments |= dict(
        gate=data.randn(4, *heads, 24), scale=data.randn(4, 1, 1, 24), shift=data.randn(1, 1, 1, 24)
    )
    op = compile_for(device)(sample.op) if compiled else sample.op

    def jagged(x, residual, **modulators):
        rows = [from_jagged(values, offsets, jagged_dim=dim) for values in (x, residual)]
        return [result.values() for result in op(*rows, **modulators)]

    def one_by_one(x, residual, **modulators):
        parts = [
            sample.op(
                *[t.narrow(dim - 1, start, end - start) for t in (x, residual)],
                **{name: m[index % len(m)] for name, m in modulators.items()},
            )
            for index, (start, end) in enumerate(itertools.pairwise(OFFSETS))
        ]
        return [torch.cat(results, dim - 1) for results in zip(*parts, strict=True)]

    torch.testing.assert_close(run(sample, arguments, jagged), run(sample, arguments, one_by_one))


def test_the_heads_may_not_be_ragged():
    x, table = from_jagged(torch.ones(ROWS, 8), torch.tensor(OFFSETS)), torch.ones(8)
    with pytest.raises(RuntimeError, match="x must have its ragged dimension before its heads"):
        ops.rms_norm_rope(x, None, table, table, across_heads=True)


def test_a_table_has_the_dimensions_before_the_heads():
    offsets = torch.tensor(OFFSETS)
    x, table = from_jagged(torch.ones(ROWS, ROWS, 2, 8), offsets), from_jagged(torch.ones(ROWS, 8), offsets)
    with pytest.raises(RuntimeError, match="cos must have shape"):
        ops.rms_norm_rope(x, None, table, table)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("lengths", [[0, 128, 0, 0, 1, 127, 300, 0], [129, 3, 1, 700], [256]], ids=str)
def test_a_sequences_modulator_reaches_its_tokens_and_no_others(lengths, compiled, device):
    op = compile_for(device)(ops.modulated_rms_norm) if compiled else ops.modulated_rms_norm
    lengths = torch.tensor(lengths, device=device)
    values = torch.randn(int(lengths.sum()), 8, dtype=torch.float64, device=device)
    x = from_jagged(values, torch.nn.functional.pad(lengths.cumsum(0), (1, 0)))
    scale = torch.randn(len(lengths), 1, 8, dtype=torch.float64, device=device, requires_grad=True)
    got = op(x, scale, None).values()
    want = ops.modulated_rms_norm(values, scale[:, 0].repeat_interleave(lengths, 0), None)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(out, scale, values) for out in (got, want)))


def shifts_by_sequence(offsets, lengths, device, wrap=lambda function: function):
    """What each of five rows gets, if a sequence's shift is its number from 1. Then the shifts' gradient."""
    x = from_jagged(*[torch.tensor(v, device=device) for v in ([[0.0] * 2] * 5, offsets, lengths)])
    shift = torch.arange(1.0, len(lengths) + 1, device=device)[:, None, None].repeat(1, 1, 2).requires_grad_()
    rows = wrap(lambda x, shift: ops.modulated_layer_norm(x, None, shift).values())(x, shift)[:, 0]
    return rows.tolist(), torch.autograd.grad(rows.sum(), shift)[0][:, 0, 0].tolist()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("offsets", "lengths", "want"),
    [([3, 0, 5], [2, 3], [2, 2, 2, 1, 1]), ([4, 1, 0, 2, 5], [1, 0, 2, 1], [3, 3, 4, 0, 1])],
    ids=["swapped", "with a hole and an empty one"],
)
def test_sequences_may_lie_in_any_order(offsets, lengths, want, compiled, device):
    wrap = compile_for(device) if compiled else lambda function: function
    assert shifts_by_sequence(offsets, lengths, device, wrap) == (want, lengths)


def test_sequences_that_overlap_cannot_have_their_own_modulators():
    with pytest.raises(RuntimeError, match="x must have sequences that do not overlap"):
        shifts_by_sequence([0, 2, 5], [3, 3], "cpu")


def test_a_write_to_a_jagged_input_is_right_or_refused(device):
    def gradient(add):
        torch.manual_seed(0)
        values = torch.randn(ROWS, 8, device=device, requires_grad=True)
        h = from_jagged(values, torch.tensor(OFFSETS, device=device)) * 2
        return torch.autograd.grad(add(h, ops.layer_norm(h).tanh()).values().square().sum(), values)

    want = gradient(torch.add)
    try:
        got = gradient(torch.Tensor.add_)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:
        torch.testing.assert_close(got, want)


def test_the_gradient_of_a_sequences_modulator_is_repeatable(device):
    x = from_jagged(torch.randn(20000, 64, device=device), torch.tensor([0, 9000, 20000], device=device))
    scale, threads = torch.randn(2, 1, 64, device=device, requires_grad=True), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        outs = (ops.modulated_rms_norm(x, scale, None).values() for _ in range(5))
        first, *others = [torch.autograd.grad(out, scale, x.values()) for out in outs]
    finally:
        torch.set_num_threads(threads)
    assert_same(others, [first] * 4)


def test_holes_compile(device):
    sample = table.Sample(table.entry("layer_norm"))
    check_holes(sample, dim=1, device=device, wrap=compile_for(device))


def check_holes(sample, dim, device, wrap=lambda function: function):
    offsets, lengths = torch.tensor([1, 3, 4, 6, 8], device=device), torch.tensor([2, 0, 1, 2], device=device)
    present = torch.tensor([1, 2, 4, 6, 7], device=device)
    arguments = for_each_row(sample, (5, 2) if dim == 1 else (2, 5), device=device)
    arguments |= {name: 0.0 for name in ("dropout_p", "dropout_ratio") if name in arguments}

    def spread(rows):
        shape = (*rows.shape[: dim - 1], ROWS, *rows.shape[dim:])
        return rows.new_full(shape, torch.nan if rows.is_floating_point() else -1).index_copy(
            dim - 1, present, rows
        )

    op = sample.op

    @wrap
    def values_of_results(arguments):  # PyTorch cannot differentiate a graph that returns holes
        return [None if result is None else result.values() for result in call(op, arguments)]

    def with_holes(**arguments):
        arguments |= {name: spread(arguments[name]) for name in row_operands(arguments)}
        results = values_of_results(nest(arguments, offsets, lengths, dim))
        for result in results:
            if result is not None and result.requires_grad:
                result.register_hook(lambda grad: spread(grad.index_select(dim - 1, present)))
        return [None if result is None else result.index_select(dim - 1, present) for result in results]

    assert_accurate(sample, arguments, run(sample, arguments, with_holes))


def two_parts(tensor):
    """A nested tensor of the older, strided layout."""
    return torch.nested.nested_tensor([tensor, tensor])


@each_rich(ROW_OPS + MLP_OPS)
def test_an_operand_that_does_not_fit_is_named(sample):
    dense, offsets = for_each_row(sample, (ROWS,)), torch.tensor(OFFSETS)
    jagged, (first, *others) = nest(dense, offsets), row_operands(dense)

    def refused(arguments, name, value):
        return message(sample.op, arguments | {name: value}).removeprefix(f"{name} must ")

    assert refused(jagged, first, two_parts(dense[first])).startswith("have the layout torch.jagged")
    assert refused(jagged, first, jagged[first].transpose(1, -1)).startswith(
        "have a last dimension that is not ragged"
    )
    for name in others:
        assert refused(dense, name, jagged[name]) == "be dense, got a nested tensor"
        assert refused(jagged, name, dense[name]).startswith(f"be jagged like {first}, ")
        assert refused(jagged, name, two_parts(dense[name])).startswith(f"be jagged like {first}")
        elsewhere = from_jagged(dense[name], torch.tensor([0, 1, 2, 3, ROWS]))
        assert refused(jagged, name, elsewhere).startswith("have the offsets")
    for name in shared_operands(dense):
        vector = from_jagged(dense[name], torch.tensor([0, 1, len(dense[name])]))
        assert (
            refused(jagged, name, vector) == refused(dense, name, vector) == "be dense, got a nested tensor"
        )


@each([entry for entry in ROW_OPS if entry.takes("x0_subset")], ("base",))
def test_indices_into_a_jagged_tensor_are_refused(sample):
    arguments = resolve(sample((ROWS,)))
    got = message(sample.op, arguments | dict(x0=from_jagged(arguments["x0"], torch.tensor(OFFSETS))))
    assert got == "x0_subset must be None when x0 is nested, got a tensor"


@each_rich(HSTU_OPS)
def test_the_hstu_ops_refuse_nested_tensors(sample):
    arguments = resolve(sample())
    for name, value in arguments.items():
        if torch.is_tensor(value):
            for nested in (from_jagged(value, torch.tensor([0, len(value)])), two_parts(value)):
                got = message(sample.op, arguments | {name: nested})
                assert got == f"{name} must be dense, got a nested tensor"


def in_other_layouts(tensor):
    yield tensor.to_sparse(), "a sparse"
    if tensor.dim() == 2:
        yield tensor.to_sparse_csr(), "a sparse"
    if tensor.is_cpu and tensor.is_floating_point() and torch.backends.mkldnn.is_available():
        yield tensor.to_mkldnn(), "an MKL-DNN"


@each_rich()
def test_no_operand_may_be_sparse(sample, backend):
    arguments = resolve(sample((ROWS,), device=backend.device))
    call(sample.op, arguments)  # a prepared call must not let one through
    for name in [name for name, value in arguments.items() if torch.is_tensor(value)]:
        for (value, kind), grad in itertools.product(in_other_layouts(arguments[name]), (False, True)):
            value = value.requires_grad_(grad and value.is_floating_point())
            assert message(sample.op, arguments | {name: value}) == f"{name} must be dense, got {kind} tensor"
