"""Concat, split and slice. The op table's tests cover what they share with the other ops."""

import hypothesis.strategies as st
import pytest
import torch
from compare import assert_same, call, cotangent, run
from gather_inputs import CONCAT, SPLIT, moves, offsets_of
from hypothesis import HealthCheck, given, settings
from torch.profiler import profile

ops = torch.ops.normops
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint64),
    *(torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]


def normal(device, *shape):
    return lambda rows: torch.randn(rows, *shape, device=device)


def assert_exact(sample, arguments, **options):
    assert_same(run(sample, arguments, **options), run(sample, arguments, sample.oracle, **options))


def test_a_small_example(backend):
    def tensor(*values):
        return torch.tensor(values, device=backend.device)

    left, right = tensor(0, 2, 2, 3), tensor(0, 1, 3, 3)
    joined = ops.concat_2D_jagged(tensor(1, 2, 3, 9), tensor(4, 5, 6, 9), left, right)
    assert joined.tolist() == [1, 2, 4, 5, 6, 3, 0, 0]
    assert [side.tolist() for side in ops.split_2D_jagged(joined, 3, 5, left, right)] == [
        [1, 2, 3],
        [4, 5, 6, 0, 0],
    ]
    assert ops.slice_2D_jagged(joined, left + right, tensor(1, 1, 0), tensor(0, 2, 3, 3), 4).tolist() == [
        2,
        4,
        6,
        0,
    ]
    assert ops.concat_2D_jagged(tensor(7, 8, 9), tensor(4, 5, 6), None, right).tolist() == [7, 4, 8, 5, 6, 9]


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    lengths=st.lists(st.tuples(*[st.sampled_from([0, 0, 1, 2, 9])] * 2), max_size=6),
    padding=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    shape=st.sampled_from([(), (3,), (2, 100)]),
)
def test_any_lengths(lengths, padding, shape, backend, poisoned):
    left, right = [[pair[side] for pair in lengths] for side in (0, 1)]
    for sample, arguments in moves(left, right, normal(backend.device, *shape), backend.device, padding):
        assert_exact(sample, arguments)


@pytest.mark.parametrize(
    "shape", [(0,), (2, 0), (1,), (17,), (64,), (100,), (512,), (1024,), (5001,)], ids=str
)
def test_any_width(shape, backend, poisoned):
    for sample, arguments in moves(
        [3, 0, 2], [1, 2, 0], normal(backend.device, *shape), backend.device, (1, 1)
    ):
        assert_exact(sample, arguments)


def test_many_sequences(backend, poisoned):
    lengths = torch.randint(3, (2, 70_000 if backend.name == "cuda" else 300)).tolist()
    for sample, arguments in moves(*lengths, normal(backend.device), backend.device):
        assert_same(call(sample.op, arguments), call(sample.oracle, arguments))


@pytest.mark.parametrize("kind", DTYPES, ids=str)
def test_the_bits_are_copied(kind, backend):
    """Random bits include NaNs of every pattern, and integers that no float holds."""

    def random_bytes(rows):
        return torch.randint(2 if kind == torch.bool else 256, (rows, 300 * kind.itemsize), dtype=torch.uint8)

    for sample, as_bytes in moves([3, 0, 2], [1, 2, 0], random_bytes, backend.device, (1, 1)):
        values = {name: v.to(backend.device).view(kind) for name, v in as_bytes.items() if "values" in name}
        got = call(sample.op, as_bytes | values)
        assert {result.dtype for result in got} == {kind}
        assert_same([result.view(torch.uint8).cpu() for result in got], call(sample.oracle, as_bytes))


def test_complex_values_have_a_gradient(backend):
    left, right = torch.randn(2, 3, 2, dtype=torch.complex64, device=backend.device, requires_grad=True)
    joined = ops.concat_2D_jagged(
        left, right, offsets_of([1, 2], backend.device), offsets_of([2, 1], backend.device)
    )
    assert_same(torch.autograd.grad(joined, (left, right), joined.conj()), (left.conj(), right.conj()))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_lazily_conjugated_values(backend):
    values = torch.randn(3, 2, dtype=torch.complex64, device=backend.device).chalf().conj()
    left, _ = ops.split_2D_jagged(values, 3, 0, offsets_of([3], backend.device))
    assert_same(left.cfloat(), values.resolve_conj().cfloat())


def test_a_slice_on_the_cpu_does_not_copy_the_other_rows():
    values, offsets = torch.randn(10_000, 8), torch.tensor([0, 10_000])
    with profile(profile_memory=True) as events:
        found = ops.slice_2D_jagged(values, offsets, torch.tensor([7]), torch.tensor([0, 1]), 1)
    assert max(event.self_cpu_memory_usage for event in events.events()) < 1000
    assert_same(found, values[7:8])


@pytest.mark.parametrize("even", ["offsets_left", "offsets_right"])
@pytest.mark.parametrize("length", [0, 1, 3])
def test_a_side_without_offsets(even, length, backend, poisoned):
    sides = [[length] * 3, [4, 0, 2]][:: 1 if even == "offsets_left" else -1]
    for sample, arguments in moves(*sides, normal(backend.device, 5), backend.device)[:2]:
        assert_same(run(sample, arguments | {even: None}), run(sample, arguments, sample.oracle))


@pytest.mark.parametrize("unused", [0, 1])
def test_one_side_of_a_split_may_get_no_gradient(unused, backend, poisoned):
    def of_the_other(result, index):
        return None if index == unused else cotangent(result, index)

    assert_exact(SPLIT, SPLIT(device=backend.device), cotangent=of_the_other)


@pytest.mark.parametrize("rows", [9, 10, 20])
def test_a_split_takes_any_padding(rows, backend, poisoned):
    (_, arguments) = moves([3, 2], [0, 4], normal(backend.device, 5), backend.device, (2, 1))[1]
    assert_exact(SPLIT, arguments | dict(values=torch.randn(rows, 5, device=backend.device)))


def test_backward_keeps_no_values(backend):
    saved = []
    for sample, arguments in moves([3, 2], [0, 4], normal(backend.device, 5), backend.device):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            run(sample, arguments)
    assert saved
    assert not any(tensor.numel() for tensor in saved if tensor.is_floating_point())


def test_rows_2_to_the_30_elements_apart(backend):
    buffer = torch.empty(2**31 + 16, dtype=torch.float16, device=backend.device)
    far_apart = buffer.as_strided((3, 16), (2**30, 1)).copy_(torch.randn(3, 16))
    for sample, arguments in [
        *moves([1, 0], [0, 2], lambda rows: far_apart[:rows], backend.device),
        *moves([1, 2], [2, 1], lambda rows: far_apart, backend.device)[:1],
    ]:
        assert_same(call(sample.op, arguments), call(sample.oracle, arguments))


@pytest.mark.cuda
def test_more_than_2_to_the_31_elements():
    rows = 2**23
    left, right = [
        torch.randint(100, (n, 1), dtype=torch.int8, device="cuda").expand(-1, 256) for n in (rows, 16)
    ]
    offsets = offsets_of([rows - 5, 5], "cuda"), offsets_of([6, 10], "cuda")
    joined = ops.concat_2D_jagged(left, right, *offsets)
    assert_same(joined[-21:], torch.cat([right[:6], left[-5:], right[6:]]))
    assert all(map(torch.equal, ops.split_2D_jagged(joined, rows, 16, *offsets), (left, right)))


@pytest.mark.parametrize("bad", [-(2**63), -3, 99, 2**40, 2**63 - 1])
def test_bad_values_reach_no_other_memory(bad, kernels, disarmed, poisoned):
    def between_nans(rows):
        return torch.nn.functional.pad(torch.ones(rows, 8), (0, 0, 99, 99), value=torch.nan).to(
            kernels.device
        )[99:-99]

    for sample, arguments in moves([3, 0, 2], [1, 2, 0], between_nans, kernels.device):
        for name in arguments.keys() & {"offsets_left", "offsets_right", "offsets", "starts", "out_offsets"}:
            spoiled = arguments[name].clone()
            spoiled[1] = bad
            found = run(sample, arguments | {name: spoiled})
            assert all(tensor.isfinite().all() for tensor in found.values())


def test_an_uneven_side_without_offsets_is_refused():
    with pytest.raises(RuntimeError, match="offsets_right must be given unless"):
        CONCAT.op(torch.ones(0), torch.ones(2), torch.tensor([0]))
